"""Every kind of loader resumes exactly."""

import os
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from tests.support.cases import partly_slow
from tests.support.data import BATCH, ROWS, WIDTH, Rows, StatefulStream, Stream, jitter, shuffled, validation
from tests.support.model import Model
from tests.support.namespace import pl
from tests.support.runs import AT_EPOCH_END, Recipe, assert_resumes, assert_same_ending, train


def seeded(seed=1):
    return torch.Generator().manual_seed(seed)


class Buckets(data.Sampler):
    """Batches of uneven sizes, drawn from the global generators, and more of a kind in each epoch."""

    def __init__(self):
        self.order, self.passes = list(range(ROWS)), 0

    def __len__(self):
        return 4

    def __iter__(self):
        self.passes += 1
        random.shuffle(self.order)
        for start, stop in ((0, 3), (3, 8), (8, 12), (12, 16)):
            yield [(index + self.passes) % ROWS for index in np.random.permutation(self.order[start:stop]).tolist()]


class ByEpoch(data.Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return ROWS

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(ROWS).tolist())


def mixup(rows):
    batch = torch.stack(rows)
    return batch.lerp(batch[torch.randperm(len(batch))], random.random() / 3)


class ReadyBatches(Rows):
    def __getitem__(self, index):
        return torch.stack([Rows.__getitem__(self, (index + shift) % self.size) for shift in range(BATCH)])


class ManyAtOnce(Rows):
    def __getitems__(self, indices):
        shift = jitter()
        return [self[index] + shift for index in indices]


class Private(Rows):
    def __init__(self, make=lambda: np.random.default_rng(3)):
        super().__init__()
        generator = make()
        self.steps = {"noise": [partial(lambda source: source.random(), generator)]}

    def noise(self):
        return self.steps["noise"][0]()


class MadeOnFirstUse(Rows):
    generator = None

    def noise(self):
        self.generator = self.generator or np.random.default_rng()
        return self.generator.normal()


class Albumented(Rows):
    def __init__(self):
        import albumentations

        super().__init__()
        self.transform = albumentations.Compose([albumentations.GaussNoise(p=0.9), albumentations.HorizontalFlip()])

    def noise(self):
        image = np.linspace(0, 1, WIDTH * 3, dtype=np.float32).reshape(1, WIDTH, 3)
        return torch.from_numpy(self.transform(image=image)["image"][0, :, 0].copy())


class SkipsAndScales(DataLoader):
    def __iter__(self):
        for number, batch in enumerate(super().__iter__()):
            yield batch * (1 + random.random() + number)


class Sampling:
    """No DataLoader at all."""

    def __iter__(self):
        return (torch.stack([jitter() for _ in range(BATCH)]) for _ in range(4))


class Wrapper:
    def __init__(self):
        self.inner = shuffled(num_workers=1, persistent_workers=True)

    def __iter__(self):
        return iter(self.inner)


class CountingLoader:
    def __init__(self):
        self.position, self.generator = 0, seeded()

    def __len__(self):
        return 4

    def __iter__(self):
        while self.position < 4:
            self.position += 1
            yield torch.rand(BATCH, WIDTH, generator=self.generator) + self.position
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class SizedStream(Stream):
    def __len__(self):
        return ROWS


def endless():
    while True:
        yield torch.randn(BATCH, WIDTH)


def stateful(dataset, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(dataset, BATCH, **options)


def combined(mode):
    return pl.utilities.CombinedLoader({"long": shuffled(), "short": shuffled(2 * BATCH)}, mode)


def graphs():
    geometric = pytest.importorskip("torch_geometric")
    items = [geometric.data.Data(x=Rows(augmented=False)[index].expand(2, -1)) for index in range(ROWS)]
    return geometric.loader.DataLoader(items, BATCH, shuffle=True)


class OnGraphs(Model):
    def loss(self, batch):
        return super().loss(batch.x)


class PullsItsOwn(Model):
    def training_step(self, dataloader_iter):
        batch, batch_idx, _ = next(dataloader_iter)
        return super().training_step(batch, batch_idx)

    def on_train_batch_start(self, batch, batch_idx):
        pass


class Module(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.generator = seeded()

    def setup(self, stage):
        self.train_rows, self.val_rows = data.random_split(Rows(ROWS + BATCH), [ROWS, BATCH])

    def train_dataloader(self):
        return DataLoader(self.train_rows, BATCH, shuffle=True, generator=self.generator)

    def val_dataloader(self):
        return DataLoader(self.val_rows, BATCH)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch + torch.rand(1)


class Curriculum(pl.LightningDataModule):
    def train_dataloader(self):
        chosen = random.sample(range(40), BATCH * (2 + self.trainer.current_epoch))
        return DataLoader(data.Subset(Rows(40), chosen), BATCH, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Rows(BATCH * (1 + self.trainer.current_epoch)), BATCH)


class Hardens(Model):
    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        self.trainer.train_dataloader.dataset.augmented = self.current_epoch != 1


class Reloads(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.sampler = Buckets()

    def train_dataloader(self):
        return DataLoader(Rows(), batch_sampler=self.sampler)


class Wheel:
    position = 0

    def turn(self):
        self.position = (self.position + 1) % 7
        return self.position


class HasAHelper(data.Sampler):
    """It also draws to tell its length."""

    def __init__(self):
        self.wheels = [Wheel()]

    def __len__(self):
        return len(torch.randperm(ROWS))

    def __iter__(self):
        return (self.wheels[0].turn() for _ in range(ROWS))


LOADERS = {
    "in order": lambda: DataLoader(Rows(), BATCH),
    "short last batch": lambda: shuffled(14),
    "drop_last": lambda: shuffled(18, drop_last=True),
    "workers": lambda: shuffled(num_workers=2),
    "persistent workers": lambda: shuffled(num_workers=2, persistent_workers=True),
    "own generator": lambda: shuffled(generator=seeded()),
    "replacement": lambda: DataLoader(Rows(), BATCH, sampler=data.RandomSampler(Rows(), True, generator=seeded())),
    "subset sampler": lambda: DataLoader(Rows(30), BATCH, sampler=data.SubsetRandomSampler(range(ROWS))),
    "weighted": lambda: DataLoader(Rows(), BATCH, sampler=data.WeightedRandomSampler([1, 2] * 8, ROWS)),
    "list as sampler": lambda: DataLoader(Rows(), BATCH, sampler=list(range(ROWS))[::-1]),
    "sampler with a helper": lambda: DataLoader(Rows(), BATCH, sampler=HasAHelper()),
    "set_epoch": lambda: DataLoader(Rows(), BATCH, sampler=ByEpoch(), num_workers=1),
    "batch sampler": lambda: DataLoader(Rows(), batch_sampler=Buckets()),
    "batch sampler, workers": lambda: DataLoader(Rows(), batch_sampler=Buckets(), num_workers=2),
    "random collate": lambda: shuffled(collate_fn=mixup),
    "batch_size=None": lambda: DataLoader(ReadyBatches(4), None, shuffle=True),
    "__getitems__": lambda: DataLoader(ManyAtOnce(), BATCH, shuffle=True),
    "private generator": lambda: DataLoader(Private(), BATCH),
    "private, unseeded": lambda: DataLoader(Private(random.Random), BATCH, num_workers=1),
    "private, made on first use": lambda: DataLoader(MadeOnFirstUse(), BATCH),
    "albumentations": lambda: DataLoader(Albumented(), BATCH),
    "albumentations, workers": lambda: DataLoader(Albumented(), BATCH, num_workers=2, persistent_workers=True),
    "subclass with __iter__": lambda: SkipsAndScales(Rows(), BATCH, shuffle=True),
    "stream": lambda: DataLoader(Stream(), BATCH),
    "stream with a length": lambda: DataLoader(SizedStream(), BATCH),
    "stream, uneven workers": lambda: DataLoader(Stream(20), 2, drop_last=True, num_workers=3),
    "stream, persistent": lambda: DataLoader(Stream(), BATCH, num_workers=2, persistent_workers=True),
    "stateful stream": lambda: DataLoader(StatefulStream(), BATCH),
    "stateful stream, workers": lambda: DataLoader(StatefulStream(), BATCH, num_workers=2),
    "StatefulDataLoader": lambda: stateful(Rows(), shuffle=True),
    "StatefulDataLoader, stream": lambda: stateful(StatefulStream(), num_workers=2),
    "loader with state_dict": CountingLoader,
    "list of batches": lambda: pl.utilities.CombinedLoader([[torch.eye(BATCH, WIDTH) * n for n in range(1, 5)]]),
    "wrapper, persistent workers": Wrapper,
    "plain iterable": Sampling,
    "two loaders": lambda: [shuffled(), DataLoader(Stream(), BATCH)],
    "min_size": partial(combined, "min_size"),
    "max_size": partial(combined, "max_size"),
    "max_size_cycle": partial(combined, "max_size_cycle"),
}
RECIPES = {name: Recipe(train=make) for name, make in LOADERS.items()} | {
    "endless generator": Recipe(train=endless, trainer={"limit_train_batches": 4}),
    "PyG": Recipe(OnGraphs, graphs),
    "dataloader_iter": Recipe(PullsItsOwn),
    "data module": Recipe(datamodule=Module),
    "reloaded": Recipe(datamodule=Curriculum, trainer={"reload_dataloaders_every_n_epochs": 1}),
    "reloaded around one sampler": Recipe(datamodule=Reloads, trainer={"reload_dataloaders_every_n_epochs": 1}),
    "reloaded seldom": Recipe(datamodule=Curriculum, trainer={"reload_dataloaders_every_n_epochs": 2, "max_epochs": 5}),
    "changed by a hook": Recipe(Hardens, lambda: shuffled(num_workers=1, persistent_workers=True)),
    "limited": Recipe(val=validation, trainer={"limit_train_batches": 3, "limit_val_batches": 1}),
    "limited stream": Recipe(train=lambda: DataLoader(StatefulStream(), 2), trainer={"limit_train_batches": 3}),
    "overfit": Recipe(val=validation, trainer={"overfit_batches": 2}),
    "two validation loaders": Recipe(val=lambda: [validation(), DataLoader(Stream(), BATCH)]),
}


@pytest.mark.parametrize("name", partly_slow(RECIPES))
def test_resumes_inside_an_epoch(tmp_path, name):
    assert_resumes(tmp_path, RECIPES[name], every=3)


@pytest.mark.parametrize("name", RECIPES)
def test_resumes_after_an_epoch(tmp_path, name):
    assert_resumes(tmp_path, replace(RECIPES[name], save=AT_EPOCH_END), every=2)


class Rotating(ByEpoch):
    def set_epoch(self, epoch):
        self.epoch, self.shift = epoch, epoch * 3


class SetsSamplerToo(Model):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.sampler.told = self.current_epoch


@pytest.mark.parametrize(("model", "starts"), [(SetsSamplerToo, 1), (Hardens, 3)])
def test_persistent_workers_start_again_only_when_their_data_has_changed(tmp_path, model, starts):
    def note_start(_):
        (tmp_path / f"worker {os.getpid()}").touch()

    options = {"num_workers": 1, "persistent_workers": True, "worker_init_fn": note_start}
    recipe = Recipe(model, lambda: DataLoader(Rows(), BATCH, sampler=Rotating(), **options))
    whole = train(tmp_path, recipe)
    assert len(list(tmp_path.glob("worker *"))) == starts
    assert_same_ending(whole, train(tmp_path, recipe, "resumed", whole.checkpoints[5]))


def test_resumes_with_spawned_workers(tmp_path):
    spawned = partial(shuffled, num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
    whole = train(tmp_path, Recipe())
    assert_same_ending(whole, train(tmp_path, Recipe(train=spawned), "resumed", whole.checkpoints[5]))


def test_the_helper_fails_stock_lightning(tmp_path):
    recipe = Recipe(options=None, trainer={"deterministic": True})
    whole = train(tmp_path, recipe)
    with pytest.raises(AssertionError):
        assert_same_ending(whole, train(tmp_path, recipe, "resumed", whole.checkpoints[5]))
