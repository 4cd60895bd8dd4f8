"""A value that a resume lacks makes it "partial", unless the value is back by itself. The new job's own values win."""

import copy
import itertools
import json
import re
import signal
import time
import weakref
from collections import defaultdict, deque, namedtuple
from functools import partial

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

from lightning_det import DivergenceError
from lightning_det.objects.clocks import clock_of
from tests.core.test_agreement import ddp
from tests.core.test_good_runs import ours
from tests.support.data import BATCH, Rows, validation
from tests.support.model import Model
from tests.support.namespace import pl
from tests.support.processes import on_ranks
from tests.support.runs import Recipe, assert_resumes, train

Move = namedtuple("Move", "rows reward")


def resume(root, recipe, number=5, **options):
    whole = train(root, recipe)
    return whole, train(root, Recipe(**vars(recipe) | options), "resumed", whole.checkpoints[number])


class Collects(Model):
    def __init__(self):
        super().__init__()
        self.batches = []

    def loss(self, batch):
        self.batches.append(batch)
        return super().loss(batch)


def test_collected_tensors_are_lost_and_the_first_save_says_so(tmp_path, recwarn):
    whole = train(tmp_path, Recipe(Collects))
    [warning] = ours(recwarn)
    assert 'Deterministic(track=["batches"])' in warning and 'Deterministic(ignore=["batches"])' in warning
    report = train(tmp_path, Recipe(Collects), "resumed", whole.checkpoints[5]).report
    assert (report.status, report.lost, report.verified_steps) == ("partial", ["batches"], 6)


@pytest.mark.parametrize(("option", "length"), [("track", 12), ("ignore", 6)])
def test_either_line_of_the_warning_gives_verified(tmp_path, recwarn, option, length):
    _, resumed = resume(tmp_path, Recipe(Collects, options={option: ["batches"]}))
    assert (resumed.report.status, resumed.report.lost, ours(recwarn)) == ("verified", [], [])
    assert len(resumed.model.batches) == length


class SavesThem(Collects):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = list(self.batches)

    def on_load_checkpoint(self, checkpoint):
        self.batches = checkpoint["mine"]


class CachesAnActivation(Model):
    def forward(self, rows):
        self.hidden = self.first(rows).detach()
        return super().forward(rows)


class HooksItselfUp(Model):
    is_set_up = False

    def loss(self, batch):
        if not self.is_set_up:
            self.last.register_forward_hook(lambda layer, inputs, output: 2 * output)
            self.is_set_up = True
        return super().loss(batch)


@pytest.mark.parametrize("model", [SavesThem, CachesAnActivation, HooksItselfUp])
def test_what_is_back_by_itself_is_not_lost(tmp_path, recwarn, model):
    whole, resumed = resume(tmp_path, Recipe(model))
    assert (resumed.report.status, resumed.weights, ours(recwarn)) == ("verified", whole.weights, [])


class CarriesItsHidden(Model):
    hidden = 0

    def loss(self, batch):
        self.hidden = (self.hidden + batch) / 2
        return super().loss(batch)


def test_what_each_step_replaces_is_still_lost_if_it_builds_on_itself(tmp_path):
    report = resume(tmp_path, Recipe(CarriesItsHidden))[1].report
    assert (report.status, report.lost) == ("partial", ["hidden"])


class Numbers(Model):
    def __init__(self):
        super().__init__()
        self.numbers = itertools.count()

    def loss(self, batch):
        return super().loss(batch) * (1 + (next(self.numbers) > 99))


@pytest.mark.filterwarnings("ignore")
def test_a_loss_is_handed_on_to_later_resumes(tmp_path):
    class CollectsEarly(Collects):
        def loss(self, batch):
            return super().loss(batch) if self.global_step < 3 else Model.loss(self, batch)

    _, resumed = resume(tmp_path, Recipe(CollectsEarly))
    for options, status in (({}, "partial"), ({"ignore": ["batches"]}, "verified")):
        again = train(tmp_path, Recipe(CollectsEarly, options=options), "again", resumed.checkpoints[1])
        assert again.report.status == status


@pytest.mark.filterwarnings("ignore")
def test_an_iterator_that_has_moved_is_lost(tmp_path):
    assert resume(tmp_path, Recipe(Numbers))[1].report.lost == ["numbers"]


class Memory:
    def __init__(self):
        self.count = 0
        self.moves = deque(maxlen=8)


class Remembers(pl.Callback):
    def __init__(self):
        self.memory = Memory()

    def on_before_backward(self, trainer, module, loss):
        self.memory.count += 1
        self.memory.moves.append(Move(module.seen[-1][1], 1.0))
        module.last.bias.data += self.memory.moves[0].rows.mean() / self.memory.count


@pytest.mark.filterwarnings("ignore")
def test_an_object_comes_back_whole_or_not_at_all_and_a_divergence_names_it(tmp_path):
    callback = Remembers()
    with pytest.raises(DivergenceError, match=r'track=\[.*"Remembers.memory.moves"'):
        resume(tmp_path, Recipe(callbacks=lambda: [Remembers()]), callbacks=lambda: [callback])
    assert callback.memory.count == len(callback.memory.moves) == 1


@pytest.mark.parametrize("path", ["Remembers.memory", "Remembers.memory.moves"])
def test_track_takes_a_callbacks_object_and_named_tuples(tmp_path, path):
    assert_resumes(tmp_path, Recipe(callbacks=lambda: [Remembers()], options={"track": [path]}), every=5)


def test_the_state_of_a_callback_that_is_gone_is_passed_over(tmp_path, recwarn):
    class Keeps(pl.Callback):
        def __init__(self):
            self.lines = []

        def on_train_batch_end(self, trainer, *_):
            self.lines.append(f"step {trainer.global_step}")

    assert resume(tmp_path, Recipe(callbacks=lambda: [Keeps()]), callbacks=list)[1].report.status == "verified"


class Anneals(Model):
    def __init__(self, temperature=1.0):
        super().__init__()
        self.config = {"temperature": temperature, "epochs": 0}

    def on_train_epoch_end(self):
        self.config["temperature"] /= 2
        self.config["epochs"] += 1


@pytest.mark.parametrize(("options", "lost"), [({}, ["config.temperature"]), ({"branch": "hotter"}, [])])
def test_a_value_that_the_new_job_was_given_stays(tmp_path, options, lost):
    _, resumed = resume(tmp_path, Recipe(Anneals), model=partial(Anneals, 8.0), options=options)
    assert (resumed.model.config, resumed.report.lost) == ({"temperature": 2.0, "epochs": 3}, lost)


class CountsFrom(Model):
    def __init__(self, count=0):
        super().__init__()
        self.count = count

    def on_train_batch_end(self, *_):
        self.count += 1


@pytest.mark.filterwarnings("ignore")
def test_a_counter_that_was_lost_stays_lost(tmp_path):
    other = partial(CountsFrom, 100)
    _, resumed = resume(tmp_path, Recipe(CountsFrom), model=other)
    again = train(tmp_path, Recipe(other), "again", resumed.checkpoints[1])
    assert (again.report.status, again.report.lost) == ("partial", ["count"])


class Toggles(Model):
    is_odd = False
    validated = 0

    def loss(self, batch):
        self.is_odd ^= self.training
        self.validated += not self.training
        return super().loss(batch) * (1 + self.is_odd + self.validated)


def test_a_flag_that_steps_switch_and_a_count_that_the_sanity_check_began_come_back(tmp_path):
    whole, resumed = resume(tmp_path, Recipe(Toggles, val=validation), 4)
    assert (resumed.report.status, resumed.weights) == ("verified", whole.weights)


class Times(Model):
    def on_train_epoch_start(self):
        self.began = time.time(), time.time_ns()
        self.started = time.time()


def test_a_clocks_reading_comes_back_as_the_present(tmp_path):
    source = train(tmp_path, Recipe(Times), max_epochs=1).checkpoints[1]
    before = time.time()
    resumed = train(tmp_path, Recipe(Times), "resumed", source, max_epochs=1)
    assert (resumed.report.status, resumed.model.started >= before) == ("verified", True)


def test_an_ordinary_number_is_no_clocks_reading():
    now = time.perf_counter()
    assert any(clock_of(time.perf_counter()) for _ in range(9))
    assert [clock_of(value) for value in (float(int(now)), torch.tensor(now).item(), 0.5, 3)] == [None] * 4


class Averages(Model):
    def __init__(self):
        super().__init__()
        self.average = torch.zeros(40, 40)
        self.own = torch.zeros(3)

    def on_train_batch_end(self, *_):
        self.average += self.last.bias.detach()
        self.own += self.global_rank + 1


def resume_averaging(root):
    whole, resumed = resume(root, ddp(Averages, devices=2, max_steps=3), 1)
    ranks = torch.load(whole.checkpoints[1], weights_only=True)["lightning_det"]["ranks"]
    tags = [
        {saved["name"]: saved.get("value", [None])[0] for saved in own["now"]["user_state"]["now"]} for own in ranks
    ]
    return tags[1], torch.equal(whole.model.average, resumed.model.average), resumed.model.own[0].item()


def test_ranks_store_once_what_they_agree_on(tmp_path):
    tags = {"average": "as on rank 0", "own": "tensor"}
    assert on_ranks(resume_averaging, tmp_path, ranks=2) == [(tags, True, 3), (tags, True, 6)]


def test_a_tensor_that_the_user_saves_too_is_written_once(tmp_path):
    class Large(Averages):
        def __init__(self):
            super().__init__()
            self.average = torch.zeros(500, 500)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["average"] = self.average

    assert 10**6 < train(tmp_path, Recipe(Large), max_steps=1).checkpoints[0].stat().st_size < 1.5 * 10**6


def test_a_replaced_object_is_freed(tmp_path):
    class Replaces(Model):
        def on_train_epoch_end(self):
            rows.chunk = torch.zeros(3, 3)
            alive.append(first() is not None)

    rows = Rows()
    rows.chunk = torch.ones(3, 3)
    first = weakref.ref(rows.chunk)
    alive = []
    train(tmp_path, Recipe(Replaces, lambda: DataLoader(rows, BATCH), save=None), max_epochs=1)
    assert alive == [False]


class Smooths(Model):
    is_first = True
    average = 0.0

    def loss(self, batch):
        self.average = float(batch.mean()) + (0 if self.is_first else self.average / 2)
        self.is_first = False
        return super().loss(batch)


@pytest.mark.parametrize(("track", "lost"), [([], ["is_first"]), (["is_first"], [])])
def test_a_set_up_that_starts_an_average_anew_is_a_loss(tmp_path, track, lost):
    assert resume(tmp_path, Recipe(Smooths, options={"track": track}))[1].report.lost == lost


class Log(dict):
    def __init__(self):
        self.count = 0


class Best(torchmetrics.MeanMetric):
    best = 0


class HoldsOddThings(Model):
    def __init__(self):
        super().__init__()
        self.history = Log()
        self.score = Best()
        self.counts = dict.fromkeys(range(6000), 0)
        self.times = [time.time()]

    def on_train_epoch_end(self):
        self.history.count += 1
        self.score.best += 1
        self.counts[3000] += 1
        self.times.append(time.time())


def test_values_in_subclasses_and_in_the_middle_of_long_containers_come_back(tmp_path):
    resumed = resume(tmp_path, Recipe(HoldsOddThings))[1]
    model = resumed.model
    assert (resumed.report.status, model.history.count, model.score.best, model.counts[3000]) == ("verified", 3, 3, 3)


@pytest.mark.filterwarnings("ignore")
def test_an_iterator_that_hides_its_position_is_lost(tmp_path):
    class Cycles(Model):
        def __init__(self):
            super().__init__()
            self.rates = itertools.cycle([1, 2])

    assert resume(tmp_path, Recipe(Cycles))[1].report.lost == ["rates"]


class Weighs(Model):
    def __init__(self, weight=1.0):
        super().__init__()
        self.class_weights = torch.full((3,), weight)

    def on_train_epoch_end(self):
        self.class_weights /= 2


def test_a_vector_that_the_new_job_was_given_stays(tmp_path):
    _, resumed = resume(tmp_path, Recipe(Weighs), model=partial(Weighs, 8.0), options={"branch": "heavier"})
    assert resumed.model.class_weights.tolist() == [2.0] * 3


class AveragesACopy(pl.Callback):
    def on_train_start(self, trainer, module):
        self.layer = copy.deepcopy(module.last)

    def on_train_batch_end(self, trainer, module, *_):
        for average, weight in zip(self.layer.parameters(), module.last.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.1)


def test_a_callbacks_copy_of_the_loaded_weights_gets_its_average_back(tmp_path):
    whole, resumed = resume(tmp_path, Recipe(callbacks=lambda: [AveragesACopy()]))
    assert resumed.report.status == "verified"
    assert torch.equal(*(run.trainer.callbacks[0].layer.bias for run in (whole, resumed)))


class AveragesLazily(pl.Callback):
    def __init__(self, keys):
        self.keys = keys
        self.average = {}

    def on_train_batch_end(self, trainer, module, *_):
        for key, weight in zip(self.keys, itertools.cycle(module.parameters())):
            self.average[key] = 0.9 * self.average.get(key, weight.detach()) + 0.1 * weight.detach()


@pytest.mark.parametrize("count", [4, 50], ids=["item by item", "as a whole"])
def test_the_first_save_warns_of_an_average_that_each_step_assigns_anew(tmp_path, recwarn, count):
    train(tmp_path, Recipe(callbacks=lambda: [AveragesLazily(range(count))]), max_epochs=1)
    [warning] = ours(recwarn)
    assert 'Deterministic(track=["AveragesLazily.average"])' in warning


def test_the_first_save_does_not_warn_of_a_dict_of_activations(tmp_path, recwarn):
    class CachesSeveral(Model):
        def __init__(self):
            super().__init__()
            self.cache = {}

        def forward(self, rows):
            self.cache.update(rows=rows, hidden=self.first(rows).detach())
            return super().forward(rows)

    train(tmp_path, Recipe(CachesSeveral), max_epochs=1)
    assert ours(recwarn) == []


class KeepsTheBest(Model):
    def __init__(self):
        super().__init__()
        self.history = {}

    def on_train_epoch_end(self):
        self.best = {"weight": self.first.weight.detach().clone()}
        self.history[f"epoch {self.current_epoch}"] = 1


def test_the_offered_track_line_works_for_what_training_creates(tmp_path, recwarn):
    train(tmp_path, Recipe(KeepsTheBest), "first")
    paths = json.loads(re.search(r"track=(\[.*?\])", ours(recwarn)[0])[1])
    assert sorted(paths) == ["best?", "history"]
    assert resume(tmp_path, Recipe(KeepsTheBest, options={"track": paths}))[1].report.status == "verified"


class StopsOnSignal(pl.Callback):
    def __init__(self, step):
        self.step = step
        self.has_signal = False
        signal.signal(signal.SIGHUP, self.note)

    def note(self, *_):
        self.has_signal = True

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            signal.raise_signal(signal.SIGHUP)


def test_a_signal_that_the_old_process_got_does_not_come_back(tmp_path):
    earlier = signal.getsignal(signal.SIGHUP)
    try:
        recipe = Recipe(callbacks=lambda: [StopsOnSignal(3)])
        runs = resume(tmp_path, recipe)
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert [run.trainer.callbacks[0].has_signal for run in runs] == [True, False]


class KeepsHistory(Model):
    """It builds the name of its second column, as a MetricCollection does."""

    is_logged = True

    def __init__(self):
        super().__init__()
        self.history = defaultdict(list)

    def on_train_epoch_end(self):
        name = "/".join(["train", "score"])
        if self.is_logged:
            self.log(name, 0.5)
        self.history["epoch"].append(self.current_epoch)
        self.history[name].append(0.5)


class KeepsUnloggedHistory(KeepsHistory):
    is_logged = False


def test_the_name_of_a_logged_metric_is_no_private_key(tmp_path, recwarn):
    whole, resumed = resume(tmp_path, Recipe(KeepsHistory))
    assert (resumed.report.status, resumed.model.history, ours(recwarn)) == ("verified", whole.model.history, [])


def test_a_dict_that_lacks_a_key_gets_none_of_its_items_back(tmp_path, recwarn):
    whole, resumed = resume(tmp_path, Recipe(KeepsUnloggedHistory))
    assert b"train/score" not in whole.checkpoints[5].read_bytes()
    assert (resumed.report.status, resumed.report.lost) == ("partial", ["history"])
    assert resumed.model.history == {"epoch": [1, 2], "train/score": [0.5, 0.5]}


class SwitchesFunction(Model):
    def __init__(self):
        super().__init__()
        self.shaping = torch.square

    def on_train_epoch_end(self):
        self.shaping = torch.abs

    def loss(self, batch):
        return self.shaping(super().loss(batch))


def test_a_divergence_offers_no_track_line_that_would_be_refused(tmp_path, recwarn):
    with pytest.raises(DivergenceError, match="had changed shaping") as raised:
        resume(tmp_path, Recipe(SwitchesFunction))
    assert "track=" not in str(raised.value)
