"""A stream returns to its position by its own state or by a fast-forward, or says that it has not."""

import multiprocessing
import queue
import random
import threading
import time
import weakref
from functools import partial
from itertools import count, islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_det import DivergenceError
from tests.support.data import BATCH, ROWS, WIDTH, Rows, StatefulStream, Stream, shuffled
from tests.support.model import Model
from tests.support.runs import AT_EPOCH_END, Recipe, assert_same_ending, train

PLAIN = Rows(100, augmented=False)


class ForgetsItsBuffer(StatefulStream):
    def __iter__(self):
        waiting = []
        for row in super().__iter__():
            waiting.append(row)
            if len(waiting) == 3:
                yield waiting.pop(1)
        yield from waiting


class KeepsTheRequest(IterableDataset):
    """Once it has been given a state, each pass starts there."""

    requested = None

    def __iter__(self):
        self.position = self.requested or 0
        while self.position < ROWS:
            self.position += 1
            yield PLAIN[self.position]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.requested = state["position"]


class RefusesToTell(Stream):
    def state_dict(self):
        raise NotImplementedError

    load_state_dict = state_dict


class CountsAndOpens(IterableDataset):
    """Its counter matters, and lies beside a handle that no checkpoint can hold."""

    passes, handle = 0, None

    def __iter__(self):
        self.handle = self.handle or threading.Lock()
        self.passes += 1
        with self.handle:
            order = np.random.default_rng(self.passes).permutation(ROWS).tolist()
        return map(PLAIN.__getitem__, order)


class CountsAndOpensByAFlag(CountsAndOpens):
    is_open = False

    def __iter__(self):
        if not self.is_open:
            self.handle = threading.Lock()
            self.is_open = True
        self.handle.locked()
        return super().__iter__()


class OpensOnce(IterableDataset):
    opened = handle = None

    def __iter__(self):
        if self.opened is None:
            self.opened, self.handle = "rows", threading.Lock()
        with self.handle:
            return iter(Stream())


class SeededByItsWorker(IterableDataset):
    rng = None

    def __len__(self):
        return ROWS

    def __iter__(self):
        self.rng = self.rng or random.Random(0)
        return (PLAIN[self.rng.randrange(99)] + get_worker_info().seed % 7 + random.random() for _ in range(ROWS))


class GoesOn(IterableDataset):
    def __init__(self):
        self.rows = (PLAIN[number] + random.random() for number in count())

    def __iter__(self):
        return islice(self.rows, ROWS)


class OneAfterTheOther:
    def __init__(self):
        self.parts = [DataLoader(Stream(8), BATCH, **PERSISTENT) for _ in range(2)]

    def __iter__(self):
        for part in self.parts:
            yield from part


class Record:
    def __init__(self, number):
        self.number = number


class ShufflesItsRecords(IterableDataset):
    def __init__(self):
        self.records = list(map(Record, range(ROWS)))

    def __iter__(self):
        random.shuffle(self.records)
        return (PLAIN[record.number] for record in self.records)


class Alternates:
    def __init__(self):
        self.sources = [iter(DataLoader(GoesOn(), 2)), (torch.rand(2, 5) for _ in count())]

    def __iter__(self):
        return (next(self.sources[number % 2]) for number in range(4))


def peeked_at():
    next(iter(loader := DataLoader(Stream(), BATCH, **PERSISTENT)))
    return loader


class ReadsAhead:
    """Its thread draws from Python's generator."""

    def __iter__(self):
        ready = queue.Queue(1)
        batches = (torch.stack([PLAIN[random.randrange(99)] for _ in range(BATCH)]) for _ in range(4))
        threading.Thread(target=lambda: [*map(ready.put, batches), ready.put(None)], daemon=True).start()
        while (batch := ready.get()) is not None:
            yield batch


def loading(stream, **options):
    return lambda: DataLoader(stream(), BATCH, **options)


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
STREAMS = {
    "a state that loses samples": loading(ForgetsItsBuffer),
    "a state that loses samples, workers": loading(partial(ForgetsItsBuffer, 32), num_workers=1),
    "a state that stays in force": loading(KeepsTheRequest),
    "a state that stays in force, persistent": loading(KeepsTheRequest, **PERSISTENT),
    "a state that fails": loading(RefusesToTell),
    "a counter beside a handle": loading(CountsAndOpens),
    "a counter beside a handle, persistent": loading(CountsAndOpens, **PERSISTENT),
    "a counter and a flag beside a handle": loading(CountsAndOpensByAFlag),
    "a name beside a handle": loading(OpensOnce),
    "persistent, with a length": loading(SeededByItsWorker, **PERSISTENT),
    "an iterator that goes on": loading(GoesOn),
    "two persistent loaders in turn": OneAfterTheOther,
    "records shuffled in place": loading(ShufflesItsRecords),
    "iterators in a list": Alternates,
    "peeked at before the fit": peeked_at,
    "a thread that draws": ReadsAhead,
}


@pytest.mark.parametrize("name", STREAMS)
def test_resumes(tmp_path, name):
    recipe = Recipe(train=STREAMS[name], save={"every_n_train_steps": 1})
    whole = train(tmp_path, recipe)
    an_epoch = len(whole.checkpoints) // 3
    for number in (an_epoch - 2, 2 * an_epoch - 1, 2 * an_epoch):
        resumed = train(tmp_path, recipe, f"resumed{number}", whole.checkpoints[number])
        assert_same_ending(whole, resumed)
        assert resumed.report.status == "verified"


class LeavesATrace(StatefulStream):
    def __init__(self, path):
        super().__init__(80)
        self.path = path

    def __iter__(self):
        for row in super().__iter__():
            with self.path.open("a") as file:
                file.write(".")
            yield row


def test_a_right_state_spares_the_workers_a_fast_forward(tmp_path):
    recipe = Recipe(train=loading(partial(LeavesATrace, trace := tmp_path / "trace"), num_workers=2))
    whole = train(tmp_path, recipe, max_epochs=1)
    trace.write_text("")
    assert_same_ending(whole, train(tmp_path, recipe, "resumed", whole.checkpoints[16], max_epochs=1))
    assert len(trace.read_text()) <= 32


class NamesItsFile(IterableDataset):
    """The name is text, which no checkpoint holds, and which the next pass does not need."""

    def __init__(self, count_row):
        self.count_row = count_row
        self.file = None

    def __iter__(self):
        for number in range(ROWS):
            self.file = f"part {number // BATCH}"
            self.count_row()
            yield PLAIN[number]


def test_a_value_that_the_next_pass_does_not_need_costs_no_fast_forward(tmp_path):
    rows_read = count()
    recipe = Recipe(train=loading(partial(NamesItsFile, rows_read.__next__)), save=AT_EPOCH_END)
    whole = train(tmp_path, recipe)
    before = next(rows_read)
    assert_same_ending(whole, train(tmp_path, recipe, "resumed", whole.checkpoints[1]))
    assert next(rows_read) - before - 1 == BATCH + ROWS


class Restarts:
    """As torchdata's nodes do, it leaves the end of a pass's workers to the freeing of its iterator."""

    def __init__(self):
        self.started = weakref.WeakSet()

    def __iter__(self):
        self.batches = (torch.rand(BATCH, 5) for _ in range(2))
        self.started.add(self.batches)
        return self.batches


def test_no_iterator_is_kept_alive(tmp_path):
    loader = Restarts()
    run = train(tmp_path, Recipe(train=lambda: loader))
    assert (list(loader.started), run.trainer.global_step) == ([loader.batches], 6)


class Peeks(Model):
    def on_train_epoch_end(self):
        self.peeked = next(iter(self.trainer.train_dataloader))


def test_the_users_own_pass_over_persistent_workers_gives_plain_batches(tmp_path):
    assert train(tmp_path, Recipe(Peeks, loading(StatefulStream, **PERSISTENT))).model.peeked.shape == (BATCH, 5)


class Stamped(Stream):
    def __iter__(self):
        return ({"rows": row, "time": time.perf_counter()} for row in super().__iter__())


class OnRows(Model):
    def loss(self, batch):
        return super().loss(batch["rows"])


def test_an_ignored_field_does_not_hide_the_position(tmp_path):
    whole = train(tmp_path, recipe := Recipe(OnRows, loading(Stamped), options={"ignore": ["time"]}))
    assert_same_ending(whole, train(tmp_path, recipe, "resumed", whole.checkpoints[5]))


class Positions(Model):
    """Starts its data from the samples that the checkpoint has consumed."""

    consumed = 0

    def __init__(self, make):
        super().__init__()
        self.make = make

    def on_load_checkpoint(self, checkpoint):
        super().on_load_checkpoint(checkpoint)
        self.consumed = BATCH * checkpoint["global_step"]

    def train_dataloader(self):
        return self.make(self.consumed)


class From(IterableDataset):
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return map(PLAIN.__getitem__, range(self.start, 32))


OWN_POSITIONS = {
    "stream": lambda start: DataLoader(From(start), BATCH),
    "a sampler of the rest": lambda start: DataLoader(PLAIN, BATCH, sampler=range(start, 32)),
}


@pytest.mark.parametrize("name", OWN_POSITIONS)
def test_data_that_finds_its_own_position_is_not_skipped_again(tmp_path, name):
    recipe = Recipe(partial(Positions, OWN_POSITIONS[name]), None, trainer={"max_epochs": 1})
    whole = train(tmp_path, recipe)
    resumed = train(tmp_path, recipe, "resumed", whole.checkpoints[2])
    again = train(tmp_path, recipe, "again", resumed.checkpoints[1])
    assert [(run.state, run.report.status) for run in (resumed, again)] == [(whole.state, "verified")] * 2


class Imagines(Model):
    def train_dataloader(self):
        class Batches:
            def __iter__(_):
                return (torch.rand(BATCH, 5) + self.last.bias.detach() for _ in range(4))

        return Batches()


def test_a_stream_that_reads_the_model_trains_on_and_says_why_it_is_not_exact(tmp_path):
    recipe = Recipe(Imagines, None)
    with pytest.warns(UserWarning, match="as it reads the model, so this resume is not exact. Save at the epoch's end"):
        resumed = train(tmp_path, recipe, "resumed", train(tmp_path, recipe).checkpoints[5])
    assert (resumed.report.status, resumed.trainer.current_epoch) == ("diverged", 3)


class Shifted(Rows):
    def noise(self):
        return super().noise() + 1


class OtherStream(Stream):
    def __init__(self):
        self.rows = Shifted()


def test_a_stream_of_other_data_has_no_such_excuse(tmp_path):
    whole = train(tmp_path, Recipe(train=loading(Stream)))
    with pytest.raises(DivergenceError, match="batch"):
        train(tmp_path, Recipe(train=loading(OtherStream)), "resumed", whole.checkpoints[5])


DATA = {
    "map-style": (
        shuffled,
        [
            lambda: DataLoader(Shifted(), BATCH, shuffle=True),
            lambda: DataLoader(Rows(), BATCH),
            lambda: DataLoader(Rows(), 2, shuffle=True),
        ],
    ),
    "stream": (loading(Stream), [loading(OtherStream), lambda: DataLoader(Stream(), 2)]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("limit", [{"max_steps": 6}, {"max_epochs": 2}], ids=str)
@pytest.mark.parametrize("kind", DATA)
def test_after_a_planned_end_the_data_is_still_compared(tmp_path, kind, limit):
    same, others = DATA[kind]
    source = train(tmp_path, Recipe(train=same, save=AT_EPOCH_END), "short", **limit).checkpoints[-1]
    reports = [train(tmp_path, Recipe(train=make, save=None), "resumed", source).report for make in (*others, same)]
    assert [report.status for report in reports] == ["diverged"] * len(others) + ["restored"]
    assert "of train[0]" in reports[-1].reason or "over train[0]" in reports[-1].reason


class Takes(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (torch.full((BATCH, WIDTH), self.source.get(timeout=5)) for _ in range(2))


def test_a_resume_after_a_planned_end_takes_nothing_from_a_queue_that_it_does_not_train_on(tmp_path):
    source = multiprocessing.Queue()
    for number in range(4):
        source.put(float(number))
    recipe = Recipe(train=lambda: DataLoader(Takes(source), None), save=AT_EPOCH_END)
    short = train(tmp_path, recipe, "short", max_epochs=1)
    resumed = train(tmp_path, recipe, "resumed", short.checkpoints[-1], max_epochs=2)
    assert (resumed.report.status, resumed.trainer.global_step, source.empty()) == ("restored", 4, True)
