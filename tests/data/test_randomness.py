"""Keyed loading keeps the meaning of the user's pipeline, and training does not depend on how it is loaded."""

import random
from functools import partial
from itertools import combinations

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler, get_worker_info

from tests.support.data import BATCH, ROWS, WIDTH, Rows, StatefulStream, Stream, shuffled, validation
from tests.support.model import Model
from tests.support.runs import Recipe, prepare, train


def rows_by_epoch(run):
    epochs = sorted({epoch for epoch, _ in run.model.seen})
    return [torch.cat([batch for seen_in, batch in run.model.seen if seen_in == epoch]) for epoch in epochs]


class Holding(Rows):
    def __init__(self, generator):
        super().__init__()
        self.generator = generator

    def noise(self):
        return self.generator.random()


SOURCES = {
    "no workers": shuffled,
    "persistent workers": partial(shuffled, num_workers=2, persistent_workers=True),
    "own generator": lambda: shuffled(generator=torch.Generator().manual_seed(1)),
    "private generator": lambda: DataLoader(Holding(random.Random(1)), BATCH, shuffle=True, num_workers=2),
    "stream": lambda: DataLoader(Stream(), BATCH, num_workers=2, persistent_workers=True),
}


@pytest.mark.parametrize("source", SOURCES)
def test_each_sample_comes_once_in_a_new_order_with_new_noise(tmp_path, source):
    epochs = rows_by_epoch(train(tmp_path, Recipe(train=SOURCES[source], save=None)))
    orders = [rows[:, 0].tolist() for rows in epochs]
    assert [sorted(order) for order in orders] == [list(range(ROWS))] * 3
    assert all(one != other for one, other in combinations(orders, 2))
    plain = Rows(augmented=False)
    noise = torch.stack([row - plain[int(row[0])] for row in torch.cat(epochs)])[:, 1]
    assert len(set(noise.round(decimals=6).tolist())) == 3 * ROWS


class Draws(Dataset):
    def __len__(self):
        return 600

    def __getitem__(self, index):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item(), index, 0])


def test_the_libraries_batches_and_epochs_draw_independently(tmp_path):
    first, second, _ = rows_by_epoch(train(tmp_path, Recipe(train=lambda: DataLoader(Draws(), 6), save=None)))
    columns = torch.cat([first[:, :3], second[:, :3], first[:, :3].roll(6, 0)], 1).T
    assert (torch.corrcoef(columns) - torch.eye(9)).abs().max() < 0.2
    assert (columns.mean(1) - 0.5).abs().max() < 0.06


def test_training_is_the_same_for_any_workers(tmp_path):
    settings = [{}, {"num_workers": 1}, {"num_workers": 3}, {"num_workers": 3, "persistent_workers": True}]
    settings += [{"num_workers": 1, "persistent_workers": True, "prefetch_factor": 7}]
    weights = {train(tmp_path, Recipe(train=partial(shuffled, **options), save=None)).weights for options in settings}
    assert len(weights) == 1


class DrawsInValidation(Model):
    def __init__(self):
        super().__init__()
        self.own = torch.Generator().manual_seed(2)

    def loss(self, batch):
        return super().loss(batch + torch.rand(1, generator=self.own) + torch.rand(1) + random.random())

    def on_validation_start(self):
        self.note("drawn", torch.rand(1), np.random.rand(), torch.rand(1, generator=self.own))


@pytest.mark.parametrize(("options", "kinds"), [({}, 1), (None, 4)], ids=["keyed", "stock control"])
def test_training_is_the_same_for_any_validation(tmp_path, options, kinds):
    settings = [{"limit_val_batches": 0}, {"num_sanity_val_steps": 0}, {"val_check_interval": 1}, {"max_epochs": 3}]
    recipe = Recipe(DrawsInValidation, val=validation, save=None, options=options)
    assert len({train(tmp_path, recipe, **trainer).weights for trainer in settings}) == kinds


def test_saving_changes_nothing(tmp_path):
    assert train(tmp_path, Recipe(save=None)).state == train(tmp_path, Recipe()).state


@pytest.mark.parametrize(("seeds", "paired"), [((1, 1), True), ((1, 2), False)])
def test_equally_seeded_loaders_stay_paired(tmp_path, seeds, paired):
    def loaders():
        shuffling = [torch.Generator().manual_seed(seed) for seed in seeds]
        datasets = [Holding(np.random.default_rng(seed)) for seed in seeds]
        return [
            DataLoader(rows, BATCH, shuffle=True, generator=own) for rows, own in zip(datasets, shuffling, strict=True)
        ]

    seen = train(tmp_path, Recipe(train=loaders, save=None)).model.seen
    assert [torch.equal(*batch) for _, batch in seen] == [paired] * 12


class Inspects(Model):
    def on_train_epoch_end(self):
        loader = self.trainer.train_dataloader
        self.found = loader, dict(vars(loader)), len(list(loader))


class AsksItsWorker(Rows):
    def noise(self):
        assert get_worker_info().dataset is self
        return self.offset


def set_offset(worker_id):
    get_worker_info().dataset.offset = 0


def test_the_users_objects_stay_theirs(tmp_path):
    loader = DataLoader(AsksItsWorker(), BATCH, shuffle=True, num_workers=1, worker_init_fn=set_offset)
    attributes = dict(vars(loader))
    assert train(tmp_path, Recipe(Inspects, lambda: loader, save=None)).model.found == (loader, attributes, 4)
    assert (type(loader), vars(loader)) == (DataLoader, attributes)


class SwitchesCollation(Model):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.train_dataloader.collate_fn = lambda rows: torch.stack(rows[:2])


@pytest.mark.filterwarnings("ignore")
def test_a_hook_may_change_the_loaders_options(tmp_path):
    seen = train(tmp_path, Recipe(SwitchesCollation, save=None), max_epochs=2).model.seen
    assert [len(batch) for _, batch in seen] == [BATCH] * 4 + [2] * 4


class Prioritises(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("priorities", torch.ones(ROWS, dtype=torch.float64))

    def loss(self, batch):
        self.priorities[batch[:, 0].long()] += 1
        return super().loss(batch)

    def train_dataloader(self):
        return DataLoader(Rows(), BATCH, sampler=WeightedRandomSampler(self.priorities, ROWS))


def test_a_sampler_only_borrows_what_it_shares_with_the_model(tmp_path):
    whole = train(tmp_path, Recipe(Prioritises, None))
    resumed = train(tmp_path, Recipe(Prioritises, None), "resumed", whole.checkpoints[5])
    assert (resumed.state, resumed.report.status) == (whole.state, "verified")


class Counted(Rows):
    def __init__(self):
        super().__init__()
        self.loaded = []

    def __getitem__(self, index):
        self.loaded.append(index)
        return super().__getitem__(index)


@pytest.mark.parametrize("kind", [Counted, StatefulStream])
def test_skipped_samples_are_not_loaded(tmp_path, kind, capsys):
    source = train(tmp_path, Recipe(train=lambda: DataLoader(kind(), BATCH))).checkpoints[2]
    dataset = kind()
    options = {"ignore": ["train_dataloader.dataset.loaded"]} if kind is Counted else {}
    train(tmp_path, Recipe(train=lambda: DataLoader(dataset, BATCH), options=options), "resumed", source, max_epochs=1)
    assert dataset.loaded == [12, 13, 14, 15]
    assert "Fast-forwarding" not in capsys.readouterr().err


@pytest.mark.parametrize("bar", [True, False])
def test_a_streams_fast_forward_is_shown_as_the_trainers_progress_is(tmp_path, capsys, bar):
    recipe = Recipe(train=lambda: DataLoader(Stream(), 2), trainer={"max_epochs": 1})
    resumed = prepare(tmp_path, recipe, "resumed", train(tmp_path, recipe).checkpoints[5], enable_progress_bar=bar)
    resumed.fit()
    assert ("Fast-forwarding the data stream" in capsys.readouterr().err) == bar


class DrawsWhenRead(dict):
    def __getitem__(self, key):
        return super().__getitem__(key) + torch.rand(())


class TakesFields(Model):
    def training_step(self, batch, batch_idx):
        self.draws = [*getattr(self, "draws", ()), float(torch.rand(()))]
        return super().training_step(batch[0].get("rows").view(-1, WIDTH), batch_idx)


@pytest.mark.parametrize("batch_size", [None, BATCH])
def test_a_list_is_keyed_if_its_samples_run_code(tmp_path, batch_size):
    """A list of plain samples cannot draw, and is loaded without a key. The model's draws show none of that."""

    def fit(kind):
        samples = [[kind(rows=torch.eye(WIDTH))] for _ in range(2 * (batch_size or 1))]
        recipe = Recipe(TakesFields, lambda: DataLoader(samples, batch_size), save=None, trainer={"max_epochs": 1})
        return train(tmp_path, recipe, kind.__name__).model

    plain = fit(dict)
    drawing = fit(DrawsWhenRead)
    assert drawing.draws == plain.draws
    assert not torch.equal(drawing.seen[0][1], plain.seen[0][1])
