"""A program's datasets, samplers and loaders. Each sample is a row of its index, its worker and a draw."""

from itertools import islice

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, get_worker_info

from tests.differential.dice import Dice, mix
from tests.differential.program import BATCH_SIZE, SAMPLES_A_RANK

_BUFFER_SIZE = 12


def _worker():
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def _in_groups(items, size=BATCH_SIZE):
    items = iter(items)
    return iter(lambda: list(islice(items, size)), [])


class Augmented(Dataset):
    def __init__(self, size, dice, count):
        self.size, self.dice, self.count = size, dice, count

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.count("dataset sample")
        return index, _worker()[0], self.dice.roll()


class Stream(IterableDataset):
    def __init__(self, kind, rank, ranks, dice, count):
        self.kind, self.rank, self.ranks, self.dice, self.count = kind, rank, ranks, dice, count
        self.position = self.start = 0

    def __iter__(self):
        self.count("dataset.__iter__")
        return self._rows()

    def _rows(self):
        self.dice.start_pass()
        (worker, workers), drawn = _worker(), []
        start, self.start = self.start, 0

        def roll():
            drawn.append(self.dice.roll())
            return drawn[-1]

        indices = range(SAMPLES_A_RANK * self.ranks)
        if self.kind != "draws":
            indices = sorted(indices, key=lambda _: roll()) if self.kind == "sorts" else _buffered(indices, roll)
        # A whole round is read before one of it is given, so that all readers draw at the same moments.
        for position, one_each in enumerate(_in_groups(indices, self.ranks * workers)):
            index = one_each[self.rank * workers + worker]
            # The n-th row shows the n-th draw whatever the slice, so that readers who shuffle alike show equal draws.
            row = index, worker, roll() if self.kind == "draws" else drawn[position]
            if position >= start:
                self.position = position + 1
                self.count("dataset sample")
                yield row
        self.position = 0


def _buffered(indices, roll):
    waiting = iter(indices)
    buffer = list(islice(waiting, _BUFFER_SIZE))
    while buffer:
        yield buffer.pop(roll() % len(buffer))
        buffer.extend(islice(waiting, 1))


class StatefulStream(Stream):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.count("dataset.load_state_dict")
        self.position = self.start = state["position"]


class Batches:
    """Takes the place of a DataLoader."""

    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return map(np.array, _in_groups(self.stream))


class StatefulBatches(Batches):
    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


class OwnSampler(Sampler):
    """Shuffles all indices and keeps one of several slices."""

    def __init__(self, size, share, shares, dice, count):
        self.size, self.share, self.shares, self.dice, self.count = size, share, shares, dice, count

    def __len__(self):
        return self.size // self.shares

    def set_epoch(self, epoch):
        self.count("sampler.set_epoch")

    def __iter__(self):
        self.count("sampler.__iter__")
        return self._indices()

    def _indices(self):
        self.dice.start_pass()
        for index in sorted(range(self.size), key=lambda _: self.dice.roll())[self.share :: self.shares]:
            self.count("sampler sample")
            yield index


class OwnIterator(OwnSampler):
    """Every `iter()` rewinds it."""

    def __iter__(self):
        self.remaining = super().__iter__()
        return self

    def __next__(self):
        return next(self.remaining)


class OwnBatches(OwnIterator):
    def __len__(self):
        return super().__len__() // BATCH_SIZE

    def _indices(self):
        return _in_groups(super()._indices())


_SAMPLERS = {"own": OwnSampler, "own iterator": OwnIterator, "own batches": OwnBatches}


def build(program, stage, rank, seed, tally):
    loaders = []
    for number, spec in enumerate(getattr(program, stage)):
        salt = mix(seed, spec.salt)
        if spec.generator == "shared":
            generator = loaders[0].generator
        else:
            generator = spec.generator and torch.Generator().manual_seed(mix(salt, spec.generator == "rank" and rank))
        loaders.append(_loader(program, spec, rank, salt, generator, tally.counter(stage, number)))
    return loaders[0] if len(loaders) == 1 else loaders


def _loader(program, spec, rank, salt, generator, count):
    dice, options = Dice(spec.randomness, (salt, "dataset"), rank), {"batch_size": BATCH_SIZE}
    if spec.is_map:
        # Each rank gets as many batches from every loader, whoever does the slicing.
        is_sliced = program.lightning_slices or spec.sampler in _SAMPLERS
        dataset = Augmented(SAMPLES_A_RANK * (program.ranks if is_sliced else 1), dice, count)
        options["shuffle"] = spec.sampler == "shuffle"
    else:
        dataset = (StatefulStream if spec.stateful else Stream)(spec.dataset, rank, program.ranks, dice, count)
    if spec.plain:
        return (StatefulBatches if spec.stateful else Batches)(dataset)
    if spec.sampler in _SAMPLERS:
        share = (0, 1) if program.lightning_slices else (rank, program.ranks)
        sampler = _SAMPLERS[spec.sampler](len(dataset), *share, Dice(spec.order, (salt, "order"), rank), count)
        options = {"batch_sampler": sampler} if spec.sampler == "own batches" else options | {"sampler": sampler}
    if spec.randomness.home.endswith("worker_init_fn"):
        options["worker_init_fn"] = _start_worker

    def collate(rows):
        count("collate_fn")
        return np.array(rows)

    options |= {"num_workers": spec.workers, "persistent_workers": spec.persistent}
    return DataLoader(dataset, collate_fn=collate, generator=generator, **options)


def _start_worker(_):
    dataset = get_worker_info().dataset
    dataset.count("worker_init_fn")
    dataset.dice.start_worker()
