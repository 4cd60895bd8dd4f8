"""Makes SIGTERM, Ctrl-C and SLURM's or submitit's requeue signal take effect between steps, on all ranks at once."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_det.core.run import Run
from lightning_det.core.submitit import Requeue
from lightning_det.objects.shadowing import shadowed
from lightning_det.trainer.internals.after_stop import StepsAfterStop
from lightning_det.trainer.internals.autoresume import Autoresume
from lightning_det.trainer.internals.exceptions import SavesAfterError, announce_early, is_spawned
from lightning_det.trainer.internals.hooks import Hooks
from lightning_det.trainer.internals.patches import Mixin
from lightning_det.trainer.internals.position import FitPosition
from lightning_det.trainer.internals.rewinding import ValidationStart
from lightning_det.trainer.internals.slurm import request_requeue, save_for_requeue, slurm_in_view
from lightning_det.trainer.namespaces import in_namespace_of

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class _Answers(NamedTuple):
    """What the ranks have said at a boundary. Each field is 0 unless some rank gave another number."""

    sigterm: int
    ctrl_c: int
    requeue_signal: int
    submitit: int
    steps_done: int
    has_batches: int
    has_loaders: int


class DeferringSignalConnector(Mixin):
    _det: "Preemption"

    def register_signal_handlers(self) -> None:
        """The handlers are no methods of this class, since they stay in place while it is taken off."""
        handlers = {"_sigterm_notifier_fn": self._det.on_sigterm, "_slurm_sigusr_handler_fn": self._det.on_requeue}
        with slurm_in_view(self.trainer), shadowed(self, **handlers):
            super().register_signal_handlers()


class Preemption:
    """A stop goes: agree at a boundary, save, train any steps that were asked for, and then requeue or raise."""

    def __init__(
        self, trainer: "Trainer", run: Run, position: FitPosition, hooks: Hooks, autoresume: Autoresume | None
    ) -> None:
        self.steps = StepsAfterStop(trainer, run, position, hooks)
        self.validation = ValidationStart(trainer, run.recorder)
        self.saves_after_error = SavesAfterError(trainer, run)
        self._trainer = trainer
        self._autoresume = autoresume
        self._ranks = run.ranks
        self._messages = run.messages
        self._reporting = run.reporting
        self._stops = run.stops
        self._exception = in_namespace_of(trainer, "utilities.exceptions.SIGTERMException")
        self._connector: Any = trainer._signal_connector
        self._submitit = Requeue(run.stops, run.ranks)
        self._requeue_signal = 0
        self._waits_for_validation = False
        # The stop that is under way.
        self._ending: BaseException | None = None
        self._requeue_due = 0
        self._is_in_steps_after_stop = False
        self._until_teardown = ExitStack()

    def on_sigterm(self, signum: int, frame: Any) -> None:
        if self._trainer.world_size == 1:
            self._connector._sigterm_notifier_fn(signum, frame)
        # Lightning's handler broadcasts here, in the middle of whichever collective the signal interrupted.
        elif not self._connector.received_sigterm and self._trainer.strategy.launcher is not None:
            self._trainer.strategy.launcher.kill(signum)
        self._connector.received_sigterm = True
        self._stops.receive(signum)

    def on_requeue(self, signum: int, frame: Any) -> None:
        self._requeue_signal = signum
        self._stops.receive(signum)

    @property
    def _has_ctrl_c(self) -> bool:
        return signal.SIGINT in self._stops.received

    @contextmanager
    def around_training(self) -> Iterator[None]:
        if not is_spawned(self._trainer):
            self._stops.catch(signal.SIGINT)
            self._submitit.defer()
        try:
            yield
            self.before_train_end()
        except BaseException as error:
            if not self._is_in_steps_after_stop:
                raise
            raise self._abandon_steps(error) from None
        finally:
            if not self._ending:  # in a stop, Lightning ignores Ctrl-C next, and its teardown restores the handler
                self._stops.release()

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Around Lightning's methods that end by acting on this rank's signal alone."""
        try:
            yield
        except self._exception as error:
            if error is self._ending or not self._trainer.received_sigterm:
                raise

    def before_batch(self) -> None:
        may_stop = self._ranks.size > 1 or self._stops.received or self._connector.received_sigterm
        if (may_stop and self._stops.poll.count_step()) or self._is_in_steps_after_stop:
            self._act()
        if self._autoresume and not self._is_in_steps_after_stop:
            self._autoresume.before_batch()

    def end_steps(self) -> None:
        """Called on all ranks before whatever is no training step."""
        if self._is_in_steps_after_stop:
            self._finish_steps()

    def before_validation(self) -> None:
        self.end_steps()
        self._act()
        self._waits_for_validation = False
        self.validation.keep()

    def after_validation_batch(self) -> None:
        self._act(has_batches=True, has_loaders=True)

    def after_validation_loader(self) -> None:
        """Ranks may have unequal numbers of batches. A rank that has finished goes on answering the others."""
        while self._act(has_loaders=True).has_batches:
            pass

    def after_validation_loaders(self) -> None:
        while self._act().has_loaders:
            pass
        self.validation.forget()

    def after_epoch(self) -> None:
        self._act()

    def before_train_end(self) -> None:
        self.end_steps()
        self._stops.release()
        self._submitit.pass_on_late_signal()
        if self._has_ctrl_c:
            raise KeyboardInterrupt

    def _act(self, *, has_batches: bool = False, has_loaders: bool = False) -> _Answers:
        """Called on all ranks at the same boundary. The arguments tell how much of a validation may be left."""
        own = self._trainer.received_sigterm, self._has_ctrl_c, self._requeue_signal, self._submitit.is_due
        steps_done = self._is_in_steps_after_stop and (self._stops.came_again or self.steps.are_done)
        said = _Answers(*self._stops.poll.answers(*own, steps_done, has_batches, has_loaders))
        ends = bool(said.sigterm or said.ctrl_c or said.submitit)
        requeue = said.requeue_signal
        if self._is_in_steps_after_stop:
            if not (said.steps_done or (ends and not self._ending)):
                return said
            self._finish_steps()
            requeue = 0
        if (ends or requeue) and self.validation.is_kept and not (said.has_batches and self._can_stop_in_validation()):
            self._stops.poll.ask_in_next_step()
            return said
        if requeue:
            self._requeue(requeue, at_once=ends)
        if said.submitit:
            self._end_by_submitit()
        elif ends:
            self._end(KeyboardInterrupt() if said.ctrl_c else self._exception())
        return said

    def _can_stop_in_validation(self) -> bool:
        if not self._waits_for_validation:
            self._waits_for_validation = self._on_any_rank(not self.validation.can_be_saved())
        return not self._waits_for_validation

    def _on_any_rank(self, flag: bool) -> bool:
        return bool(self._ranks.total([int(flag)])[0])

    def _requeue(self, signum: int, *, at_once: bool) -> None:
        """The job's save takes the place of Lightning's hpc_ckpt, which every later fit and test would load too."""
        if self._autoresume:
            self._autoresume.save()
        if at_once or self._on_any_rank(not self.steps.are_possible):
            self._requeue_signal = 0
            if self._autoresume:
                request_requeue(self._trainer, signum)
            else:
                self._connector._slurm_sigusr_handler_fn(signum, None)
            return
        self._stops.begin()
        self._requeue_due = signum
        if not self._autoresume:
            with self.steps.around_stopping_hooks():
                save_for_requeue(self._trainer)
        self._begin_steps()

    def _end_by_submitit(self) -> None:
        self._stops.begin()
        if self._autoresume:
            self._autoresume.save()
        self._end(self._submitit.hand_over())

    def _end(self, ending: BaseException) -> None:
        self._stops.begin()
        self._ending = ending
        self._stops.has_stopped_all_ranks = True
        self._connector.received_sigterm |= isinstance(ending, self._exception)
        if self._autoresume and not self._submitit.is_handed_over:  # submitit reads the exit status that it has set
            self._autoresume.stop(ending)
        if self._on_any_rank(not self.steps.are_possible):
            raise ending
        with self.steps.around_stopping_hooks():
            self._ending = announce_early(self._trainer, ending, self._until_teardown)
        self._begin_steps()

    def _begin_steps(self) -> None:
        self._is_in_steps_after_stop = True
        if self._on_any_rank(not self.steps.are_needed() or self._stops.came_again):
            self._finish_steps()
            return
        self._stops.wait_out_echo()
        if self._ending:  # the steps' hooks must not see that the run is stopping
            self._until_teardown.callback(setattr, self._connector, "received_sigterm", self._trainer.received_sigterm)
            self._connector.received_sigterm = False
            self._stops.has_stopped_all_ranks = False
        self.steps.begin()

    def _finish_steps(self) -> None:
        self.steps.store()
        self._ranks.exchange(None)  # the first rank to exit, or to requeue, may have the others killed
        self._request_requeue()
        self._is_in_steps_after_stop = False
        if self._ending:
            self._stops.has_stopped_all_ranks = True
            raise self._ending
        self._stops.go_on()
        self._requeue_signal = 0

    def _abandon_steps(self, error: BaseException) -> BaseException:
        """After an error in the extra steps, the stop ends as it would have without them. Returns what to raise."""
        self._is_in_steps_after_stop = False
        if error is self._reporting.raised:
            return error
        self._messages.warn(
            f"the steps after the stop ended early on {error!r}. The checkpoint is not affected.", any_rank=True
        )
        self._request_requeue()
        return self._ending or self._exception()  # a requeue is followed by SIGTERM

    def _request_requeue(self) -> None:
        signum = self._requeue_due
        self._requeue_due = 0
        if signum:
            request_requeue(self._trainer, signum)

    def close(self) -> None:
        self._until_teardown.close()
        self.saves_after_error.close()
