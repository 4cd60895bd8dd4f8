"""A hand-written loop from top to bottom: its start or resume, its epochs, passes, steps and saves, and its end."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from types import FrameType
from typing import Any

import torch.distributed as dist

from lightning_det.core.entry import Entry, any_rank_in, rank_in
from lightning_det.core.messages import Messages
from lightning_det.core.observer import HookObserver
from lightning_det.core.options import Options
from lightning_det.ledger.record import EPOCH_END, When
from lightning_det.ledger.report import Report
from lightning_det.loop.host import LoopHost
from lightning_det.loop.position import Counts, LoopPosition, Phase
from lightning_det.loop.stopping import StopRequest
from lightning_det.loop.trained import Trained
from lightning_det.loop.training import Training
from lightning_det.loop.variables import Variables
from lightning_det.mode import deterministic_mode, horovod_is_running, refuse_xla
from lightning_det.objects.rngs import global_rngs, mix_in, preserved
from lightning_det.objects.search import find_rngs
from lightning_det.ranks.distributed import DistributedRanks
from lightning_det.ranks.group import Ranks, SingleProcess
from lightning_det.ranks.roll_call import RollCall

_LONE_SAVE = (
    "loop.state_dict() was called on rank {rank}, but not on all {size} ranks. It is a collective call, since it "
    "gathers every rank's state. Call it on all ranks at the same step, and write the file on one:\n"
    '    checkpoint = {{"loop": loop.state_dict(), ...}}\n'
    "    if rank == 0:\n"
    "        torch.save(checkpoint, path)"
)
_NO_STEP = (
    "the loop has ended with no step recorded, so its checkpoints have no position and a resume proves nothing. "
    "Train in `for step in loop.steps(n)` or in `for batch in loop.batches(loader)`."
)
_SUPERSEDED = (
    "Another loop.{0} began while this one was open, and only one can be. "
    "Combine loaders that go side by side as in loop.batches(zip(first, second)), and validate under loop.validation()."
)

# Called as a script enters a loop. A command sets the loop's `options` and its `observer` here.
before_each_loop: list[Callable[["ControlFlow"], None]] = []


class ControlFlow:
    def __init__(self, trained: Trained, options: Options, position: LoopPosition) -> None:
        self.trained = trained
        self.options = options
        self.observer = HookObserver()
        self.stop: StopRequest | None = None  # from the start of the context
        self._position = position
        self.report = Report()
        self.may_load = True
        self._variables = Variables([trained.model, *trained.optimizers], options.track)
        self._training: Training | None = None
        self._loaded: Entry | None = None  # until it is restored
        self._saved = Counts()  # where the loaded state stands
        self._final: Entry | None = None  # the state that the script gets after the context
        # Each stands for the open iterator of its kind, so that an older one can tell that it was superseded.
        self._open_epochs: object = None
        self._open_pass: object = None
        self._at_break: tuple[Counts, Any] | None = None  # the counts and the digests as the script left a pass
        self._empty_pass: When | None = None  # of this epoch, which a later pass may make up for
        self._validations = 0  # the contexts that are open
        self._validations_before_start = 0
        self._has_epochs = False
        self._has_passes = False
        self._has_ended = False
        self._are_in_step = True  # whether all ranks have had the same number of batches

    @contextmanager
    def running(self) -> Iterator[None]:
        refuse_xla(self.trained.device)
        if horovod_is_running():
            raise RuntimeError("DeterministicLoop does not support Horovod. Use torch.distributed, or a Trainer.")
        is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self.ranks: Ranks = DistributedRanks(self.trained.device) if is_distributed else SingleProcess()
        for function in before_each_loop:
            function(self)
        self.observer.on_setup()
        options = self.options
        mode = deterministic_mode(
            warn_only=options.warn_only,
            fill_uninitialized_memory=options.fill_uninitialized_memory,
            kernels=options.kernels,
            portable_dropout=options.portable_dropout,
        )
        self.stop = StopRequest(self.ranks, self._position, self.trained.device)
        with (
            mode,
            closing(self.stop),
            closing(RollCall.with_places(self.ranks, self._position.place)) as self._roll_call,
        ):
            try:
                yield
                self._end()
            finally:
                self._close()

    def load(self, entry: Entry | None) -> None:
        if self._training:  # torch.distributed.checkpoint has asked for a state to load into
            self._training.run.close()
        self._training = None
        self._loaded = entry
        if entry:
            own = rank_in(entry, dist.get_rank() if dist.is_available() and dist.is_initialized() else 0)
            self._saved = Counts(**(own or any_rank_in(entry))["now"]["position"])
            self._position.go_to(vars(self._saved))
            self._are_in_step = len({each["now"]["position"]["step"] for each in entry["ranks"] if each}) == 1

    def started(self) -> Training:
        """The run begins as late as can be, so that the script may seed and load inside the context."""
        if self._training:
            return self._training
        entry = self._loaded
        origin = entry and (entry["writer"], entry["ledger"] and entry["ledger"]["segment"])
        if len(set(self.ranks.exchange(origin))) > 1:
            raise RuntimeError(
                "The ranks have not loaded the same state. Call loop.load_state_dict() on all ranks, with the same "
                "checkpoint. It holds every rank's part."
            )
        host = LoopHost(self.trained, self._variables, self.ranks, self._position)
        training = Training(host, self.options, self.report, self.observer)
        self._training = training
        if not entry:
            training.run.begin(tentatively=True)
            return training
        # Ranks may have had different numbers of batches.
        entry = entry.copy()
        if entry["ledger"]:
            entry["ledger"] = entry["ledger"] | {"batch": self._saved.step}
        training.load(entry, is_in_pass=self._saved.is_in_pass)
        return training

    def _restore(self) -> None:
        if self._loaded:
            training = self.started()
            self._loaded = None
            training.restore()

    def _restore_outside_pass(self) -> None:
        """Keeps the present position: if the state was saved inside a pass, the script has left that pass out."""
        if self._loaded:
            counts = self._position.counts
            phase = self._position.phase
            self._restore()
            self._position.counts = counts
            self._position.phase = phase

    def epochs(self, count: int, caller: FrameType) -> Iterator[int]:
        self._leave_epoch()
        self._read_variables(caller)
        del caller  # or the function's variables would live as long as this iterator
        training = self.started()
        training.take_variables()
        this = object()
        self._open_epochs = this
        self._has_epochs = True
        self.may_load = False
        position = self._position
        if position.epoch == count and not (self._saved.is_in_pass or self._saved.is_in_epoch):
            self._restore_outside_pass()  # the script's code after these epochs is yet to run
        while position.epoch < count:
            self._begin_epoch(training)
            try:
                yield position.epoch
            except GeneratorExit:
                if self._open_epochs is this:
                    self._variables.keep_alive()
                    self._leave_epoch()
                raise
            self._require_open(self._open_epochs is this, "epochs()")
            self._leave_pass()
            self._restore_outside_pass()
            training.body.check_since_save()
            if self._empty_pass:
                training.run.ledger.compare_end_of_data(self._empty_pass)
            position.end_epoch()
        self._variables.keep_alive()

    def _read_variables(self, caller: FrameType) -> None:
        self._variables.read(caller)
        self.trained.look_for_wrappers(caller)

    def _require_open(self, is_open: bool, name: str) -> None:
        if self._has_ended:
            raise RuntimeError(f"loop.{name} went on after the loop's context had ended. Keep it inside the `with`.")
        if not is_open:
            raise RuntimeError(_SUPERSEDED.format(name))

    def _begin_epoch(self, training: Training) -> None:
        self._at_break = None
        self._empty_pass = None
        training.body.forget_save()
        if self._saved.is_in_pass and self._saved.is_in_epoch and self._loaded:
            training.go_before_pass(0)
        else:
            self._restore_outside_pass()
        self._position.begin_epoch()
        training.begin_epoch()

    def _leave_epoch(self) -> None:
        """A run that stops inside a pass goes on there, unless its code after the pass has changed something."""
        position = self._position
        self._open_epochs = None
        self._leave_pass()
        if position.counts.is_in_epoch and self._training:
            if self._at_break and self._at_break[1] == self._training.body.state(with_rngs=False):
                position.stopped_at = self._at_break[0]
            position.end_epoch(is_counted=position.phase is Phase.EPOCH_END)

    def _is_before_saved_pass(self) -> bool:
        saved = self._saved
        counts = self._position.counts
        if not self._loaded:
            return False
        if counts.is_in_epoch:
            return counts.passes_in_epoch + 1 < saved.passes_in_epoch
        return not self._has_epochs and (saved.is_in_epoch or saved.epoch > 0)

    def _is_at_saved_pass(self) -> bool:
        return bool(self._loaded) and self._saved.is_in_pass and not self._is_before_saved_pass()

    def length_of(self, loader: Any) -> Callable[[], int]:
        """The number of batches that `batches` would give now."""
        if not self._validations and self._is_before_saved_pass():
            return lambda: 0
        done = self._saved.batches_in_pass if self._is_at_saved_pass() and not self._validations else 0
        return lambda: max(len(loader) - done, 0)

    def batches(self, loader: Any, caller: FrameType) -> Iterator[Any]:
        if self._validations:
            yield from loader
            return
        self._leave_pass()
        is_first = not (self._has_epochs or self._has_passes)
        if is_first:
            self._read_variables(caller)
        del caller
        training = self.started()
        position = self._position
        self.may_load = False
        self._has_passes = True
        if is_first:
            training.take_variables()
        if self._is_before_saved_pass():
            self._skip_pass(training, loader)
            return
        with closing(self._begin_pass(training, loader)) as batches:
            yield from self._take_steps(training, batches, "batches()")
        last = position.when(position.step - 1, EPOCH_END)
        position.end_pass()
        training.end_pass()
        if last.batch_idx < 0 and position.counts.is_in_epoch:
            self._empty_pass = last  # the recorded steps may be those of this epoch's next pass
        else:
            training.run.ledger.compare_end_of_data(last)

    def steps(self, count: int, caller: FrameType) -> Iterator[int]:
        position = self._position
        if position.counts.is_in_epoch or self._validations:
            raise RuntimeError(
                "loop.steps() counts the whole run's steps, so it cannot stand in an epoch or a validation. "
                "For a number of steps in each epoch, write loop.batches(range(n))."
            )
        self._leave_pass()
        self._read_variables(caller)
        training = self.started()
        training.take_variables()
        self.may_load = False
        if position.step + position.counts.is_at_top > count:  # the checkpoint is from a later stage of the script
            return
        is_resumed = bool(self._loaded)
        self._restore_outside_pass()
        training.begin_steps(is_resumed=is_resumed)
        training.top.follow(caller)
        del caller
        yield from self._take_steps(training, range(position.step, count), "steps()")
        training.top.follow(None)
        position.end_pass()

    def _take_steps(self, training: Training, batches: Iterable[Any], name: str) -> Iterator[Any]:
        assert self.stop
        this = object()
        self._open_pass = this
        try:
            for batch in batches:
                training.run.before_batch(self._all_come_to_agree)
                self.stop.agree(self._all_come_to_agree)
                training.begin_step(batch)
                yield batch
                self._require_open(self._open_pass is this, name)
                training.end_step()
        except BaseException:
            if self._open_pass is this:
                self._leave_pass()
            raise
        self._open_pass = None

    def _skip_pass(self, training: Training, loader: Any) -> None:
        self._position.skip_pass()
        if (counts := self._position.counts).is_in_epoch and training.run.resume:
            training.loading.place_of(loader)
            training.go_before_pass(counts.passes_in_epoch)

    def _begin_pass(self, training: Training, loader: Any) -> Generator[Any, None, None]:
        position = self._position
        resume = training.run.resume
        is_resumed = self._is_at_saved_pass()
        if training.body.forget_save() and position.phase is Phase.EPOCH_END:
            training.run.messages.warn(
                "the script saved between two passes of one epoch. A resume from that checkpoint begins the next "
                "epoch, and so will differ. Save inside a pass, or after the last one."
            )
        if is_resumed:
            self._saved.is_in_epoch = position.counts.is_in_epoch
            position.load_state_dict(vars(self._saved))
        else:
            self._restore_outside_pass()
            position.begin_pass()
        self._at_break = None
        self._empty_pass = None
        training.begin_pass(is_resumed=is_resumed)
        saved = resume.snapshot["data"] if is_resumed and resume else {}
        return training.loading.batches(loader, self._restore if is_resumed else None, saved)

    def _all_come_to_agree(self) -> bool:
        """Ranks with different numbers of batches compare notes only at saves and at the end."""
        self._are_in_step = self._are_in_step and self._roll_call.all_come(f"step {self._position.step}")
        return self._are_in_step

    def _leave_pass(self) -> None:
        position = self._position
        training = self._training
        was_open = self._open_pass
        self._open_pass = None
        if not (was_open and training):
            return
        with suppress(RuntimeError):  # after an exception, the device may be broken
            if position.batch_begun:
                training.body.leave()
            self._at_break = replace(position.counts), training.body.state(with_rngs=False)
            training.end_pass()
        training.top.follow(None)
        position.stopped_at = None if position.counts.is_in_epoch else replace(position.counts)
        position.end_pass()

    def record(self, loss: Any, values: Mapping[str, Any]) -> None:
        if self._training and self._position.batch_begun and not self._validations:
            self._training.body.record(loss, values)
        elif self._training and not self._loaded:
            self._training.run.steps.user_values.take_metrics({**values} if loss is None else {"loss": loss, **values})

    @contextmanager
    def validation(self) -> Iterator[None]:
        """A validation starts no run, since one rank may validate alone."""
        with self._training.validating() if self._training else self._validating_before_start():
            self._validations += 1
            try:
                yield
            finally:
                self._validations -= 1

    @contextmanager
    def _validating_before_start(self) -> Iterator[None]:
        self._validations_before_start += 1
        rngs = global_rngs(self.trained.device) | find_rngs({"": self.trained.model})
        with preserved(rngs.values()):
            for rng in rngs.values():
                mix_in(rng, self._validations_before_start)
            yield

    def entry(self) -> Entry:
        if self._loaded:
            return self._loaded
        if self._training and self._training.run.reporting.raised:
            raise self._training.run.reporting.raised
        if not self._roll_call.all_come(f"save at {self._position.place()}"):
            raise RuntimeError(_LONE_SAVE.format(rank=self.ranks.rank, size=self.ranks.size))
        training = self.started()
        entry = training.entry(training.body.settle())
        training.run.warn_of_unsaved(entry, None)
        if self._position.phase in (Phase.STEP, Phase.EPOCH_END):
            training.body.remember_save(in_validation=self._validations > 0)
        return entry

    def entry_outside(self) -> Entry | None:
        """The state before the context or after it. Any rank may ask alone."""
        if self._training and self._training.run.reporting.raised:
            raise self._training.run.reporting.raised
        if self._training and not (self._final or self._loaded):
            raise RuntimeError(
                "The loop has no state, as an error has kept it from taking one. Use the last checkpoint."
            )
        return self._loaded or self._final

    def _end(self) -> None:
        self._leave_epoch()
        if not self._position.step:
            Messages(self.ranks.rank == 0).warn(_NO_STEP)
        training = self._training
        has_diverged = training and training.run.reporting.raised
        if not has_diverged and self._roll_call.all_end() and (training or self._loaded):
            training = self.started()
            self._restore_outside_pass()
            training.finish()
            self._final = training.entry(None)

    def _close(self) -> None:
        """Also after an exception, when the other ranks cannot be asked."""
        self._has_ended = True
        if training := self._training:
            with closing(self._variables), closing(training.run), suppress(Exception):
                if not (self._final or self._loaded or training.run.reporting.raised):
                    self._leave_epoch()
                    training.host.was_interrupted = True
                    self._final = training.entry(None)
