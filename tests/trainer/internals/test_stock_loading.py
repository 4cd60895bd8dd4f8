"""When stock Lightning asks for loaders, iterates them and pulls from them."""

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_det.trainer.namespaces import in_namespace
from tests.support.namespace import pl
from tests.trainer.internals.assumptions import BATCHES, Journal, assumes, build, fit, note_calls


class Stream:
    def __init__(self, calls):
        self.calls = calls

    def __iter__(self):
        self.calls.append("iter")
        return self._batches()

    def _batches(self):
        for number in range(BATCHES):
            self.calls.append("pull")
            yield torch.tensor([float(number)])


class Sized(Stream):
    def __len__(self):
        return BATCHES


def fed_by(kind, **actions):
    module = Journal(**actions)
    module.train_dataloader = lambda: kind(module.calls)
    return module


@assumes("loading.py", "the fetcher keeps one batch ahead in `batches` if the loader has no length, and none if it has")
@pytest.mark.parametrize(("kind", "ahead"), [(Sized, [0, 0, 0]), (Stream, [1, 1, 0])])
def test_prefetching(tmp_path, kind, ahead):
    seen = []

    def look(module):
        fetcher, begun = module.trainer.fit_loop._data_fetcher, module.calls.count("on_train_batch_start")
        seen.append((len(fetcher.batches), module.calls.count("pull") - begun, fetcher.fetched - begun))

    fit(tmp_path, fed_by(kind, on_train_batch_start=look))
    assert seen == [(count, count, count) for count in ahead]


@assumes(
    "loading.py", "the first epoch's iterator is made in `setup_data`, and later ones in the epoch's `on_run_start`"
)
def test_where_the_iterator_is_made(tmp_path):
    trainer, module = build(tmp_path, max_epochs=2), fed_by(Sized)
    note_calls(module.calls, trainer.fit_loop, "_load_combined_loader_states")
    note_calls(module.calls, trainer.fit_loop.epoch_loop, "on_run_start")
    trainer.fit(module)
    # The first only tells whether the loader can be iterated.
    order = ["iter", "_load_combined_loader_states", "iter", "on_train_start", "on_run_start", "on_run_start", "iter"]
    assert [call for call in module.calls if call in order] == order


@assumes("loading.py", "each validation makes its iterator in the validation loop's `reset`")
def test_where_a_validations_iterator_is_made(tmp_path):
    trainer, module = build(tmp_path, max_epochs=2), Journal(on_validation_start=None)
    module.val_dataloader = lambda: Sized(module.calls)
    note_calls(module.calls, trainer.fit_loop.epoch_loop.val_loop, "reset")
    trainer.fit(module)
    order = ["reset", "iter", "on_validation_start"]
    assert [call for call in module.calls if call in order] == ["iter", *order * 2]


@assumes(
    "loading.py", "a loop asks for its loaders again when they are due or `_combined_loader` is None, and only then"
)
@pytest.mark.parametrize(("every", "dropped", "requests"), [(0, False, 1), (1, False, 2), (0, True, 2)])
def test_when_loaders_are_asked_for(tmp_path, every, dropped, requests):
    def drop(module):
        if dropped:
            module.trainer.fit_loop._combined_loader = None

    module = Journal(train_dataloader=None, on_train_epoch_end=drop)
    fit(tmp_path, module, max_epochs=2, reload_dataloaders_every_n_epochs=every)
    assert module.calls.count("train_dataloader") == requests


@assumes(
    "loading.py", "the iterator of a combined loader's mode takes loaders and limits, and numbers batches by `_idx`"
)
@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle", "max_size"])
@pytest.mark.parametrize("pulled", [0, 2])
def test_a_combined_iterator_can_start_midway(mode, pulled):
    modes = in_namespace(pl.__name__, "utilities.combined_loader._SUPPORTED_MODES")
    iterator = iter(modes[mode]["iterator"]([range(9), range(9)], [4, 4]))
    iterator._idx = pulled
    assert next(iterator) == ([0, 0], pulled, 0)
    assert len(iterator) == 4 and iterator._idx == pulled + 1


@assumes("loading.py", "a checkpoint gets the loaders' states from the combined loader's `_state_dicts`")
def test_where_loaders_states_come_from(tmp_path):
    class Stateful(Sized):
        def state_dict(self):
            return {"at": 1}

        def load_state_dict(self, state):
            self.calls.append(state)

    loop = fit(tmp_path, fed_by(Stateful)).fit_loop
    assert loop.state_dict()["state_dict"] == {"combined_loader": [{"at": 1}]}
    loop._combined_loader._state_dicts = list
    assert loop.state_dict()["state_dict"] == {}


@assumes("loading.py", "the DistributedSampler that is added takes its seed from PL_GLOBAL_SEED")
@pytest.mark.parametrize("seed", [5, 6])
def test_the_seed_of_an_added_sampler(tmp_path, monkeypatch, seed):
    monkeypatch.setenv("PL_GLOBAL_SEED", str(seed))
    trainer = build(tmp_path, strategy="ddp", devices=2)
    assert trainer._data_connector._prepare_dataloader(DataLoader(range(4)), True, "train").sampler.seed == seed


@assumes("loops.py", "the fit loop's `on_advance_start` tells the samplers their epoch")
def test_where_samplers_learn_their_epoch(tmp_path):
    trainer, module = build(tmp_path, max_epochs=2), Journal()
    loader = module.train_dataloader()
    loader.sampler.set_epoch = module.calls.append
    note_calls(module.calls, trainer.fit_loop, "on_advance_start")
    trainer.fit(module, loader)
    starts = [number for number, call in enumerate(module.calls) if call == "on_advance_start"]
    assert [module.calls[start + 1] for start in starts] == [0, 1]
