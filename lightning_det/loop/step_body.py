"""Follows the body of the script's inner loop, which shows itself only by its calls and its optimizers' steps."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lightning_det.core.run import Run
from lightning_det.hashing import fingerprint
from lightning_det.ledger.finding import described
from lightning_det.loop.position import LoopPosition
from lightning_det.loop.rewinding import TrainingModes
from lightning_det.state.extra_tensors import by_place


class StepBody:
    def __init__(self, run: Run, position: LoopPosition, modes: TrainingModes) -> None:
        self._run = run
        self._steps = run.steps
        self._position = position
        self._modes = modes
        self._hooks = [optimizer.register_step_post_hook(self._after_update) for optimizer in run.tensors.optimizers()]
        self._shows_training = False
        self._has_updated = False
        self._has_taken_modes = False
        self._was_left = False
        self._has_warned = False
        self._gradients_at_start: list[Any] = []
        self._exception_at_start: BaseException | None = None
        self._at_save: dict[tuple[str, str], int] | None = None
        self._at_save_at_top: dict[tuple[str, str], int] | None = None

    def begin_pass(self) -> None:
        """The script goes on, so a step that it left early is as whole as it will be."""
        self._has_taken_modes = False
        self._was_left = False
        self._steps.commit()

    def begin(self, batch: Any) -> None:
        self._shows_training = False
        self._has_updated = False
        self._at_save_at_top = None
        self._gradients_at_start = self._gradients()
        self._exception_at_start = sys.exc_info()[1]
        self._steps.begin()
        self._steps.take_batch(batch)

    def _gradients(self) -> list[Any]:
        gradients = (parameter.grad for parameter in self._run.tensors.parameters()[1])
        return [(id(gradient), gradient._version) for gradient in gradients if gradient is not None]

    def watch_backward(self) -> None:
        """A scaler may leave out the update, and the script then clears the gradients. Two hooks still see that."""
        trained = [item for item in self._run.tensors.parameters()[1] if item.requires_grad and not is_lazy(item)]
        for parameter in trained[:1] + trained[-1:]:
            self._hooks.append(parameter.register_post_accumulate_grad_hook(self._after_backward))

    @torch.compiler.disable
    def _after_backward(self, parameter: torch.Tensor) -> None:
        self._shows_training = True

    def has_trained(self) -> bool:
        """Whether the latest step has recorded, run a backward pass or updated."""
        return self._shows_training or self._has_updated or not set(self._gradients()) <= set(self._gradients_at_start)

    def record(self, loss: Any, values: Mapping[str, Any]) -> None:
        if loss is not None or not self._position.counts.is_at_top:  # other values may be those of an evaluation
            self._shows_training = True
            self._take_modes()
        if loss is not None:
            self._steps.take_loss(loss if isinstance(loss, torch.Tensor) else fingerprint(loss))
        self._steps.take_values(values)

    @torch.compiler.disable
    def _after_update(self, optimizer: Any, *_: Any) -> None:
        """torch.distributed.checkpoint takes a step at the rate of 0, which is no part of the training."""
        rates = [group.get("lr") for group in optimizer.param_groups]
        if self._position.batch_begun and not all(type(rate) is float and not rate for rate in rates):
            self._has_updated = True
            self._take_modes()
            self._steps.take_inputs()
            self._steps.take_gradients(optimizer)

    def _take_modes(self) -> None:
        if not self._has_taken_modes:
            self._has_taken_modes = True
            self._modes.take_modes_of_step()

    def end(self) -> None:
        if self._position.counts.is_at_top and not self.has_trained():
            if self._position.step == 0:
                self._position.counts.trains_in_each_step = False
            self._check_save_at_top()
        self._hold()
        self._steps.commit(may_pile=True)

    def _check_save_at_top(self) -> None:
        """In a step that does not train, a save at the end of the body looks like one at its top."""
        if self._at_save_at_top and self._at_save_at_top == self.state():
            self._has_warned = True
            self._run.messages.warn(
                "the script saved at the end of a step that did not train. A resume from that checkpoint takes the "
                "step again, and so may differ. Write loop.batches(range(n)) for loop.steps(n), where a save always "
                "counts its step as done."
            )

    def _hold(self) -> None:
        self._steps.take_output(None, is_new_loss=False, ran_backward=True)
        self._steps.hold()
        self._position.end_step()
        self.check_since_save()

    def leave(self) -> None:
        """After a `break` or an exception, which look alike from here. A batch that went unused is not counted."""
        self._was_left = True
        if self.has_trained():
            self._hold()
        else:
            self._steps.drop()
            self._position.end_step(is_counted=False)

    def settle(self) -> str | None:
        """Before a save or the end: records a step that was left after its update, or tells that it is half done."""
        if self._was_left and sys.exc_info()[1] not in (None, self._exception_at_start):
            return "it was saved inside a half-done step, after an exception"
        if self._was_left and self._has_updated:
            self._steps.commit()
        return None

    def state(self, *, with_rngs: bool = True) -> dict[tuple[str, str], int]:
        rngs = {"rng": self._run.rngs.digests()} if with_rngs else {}
        return by_place(rngs | self._run.recorder.state().digests())

    def remember_save(self, *, in_validation: bool) -> None:
        state = None if self._has_warned else self.state(with_rngs=not in_validation)
        if self._position.counts.is_at_top:
            self._at_save_at_top = state
        else:
            self._at_save = state

    def forget_save(self) -> bool:
        """Tells whether the script had saved."""
        at_save = self._at_save
        self._at_save = None
        return at_save is not None

    def check_since_save(self) -> None:
        """At the end of the code that a resume from the last save passes over."""
        if not (at_save := self._at_save):
            return
        now = self.state()
        self._at_save = None
        changed = [place for place, digest in at_save.items() if now.get(place) != digest]
        # A schedule-free optimizer goes back to its training weights, as it will on a resume.
        if changed and not any(name.endswith(".train_mode") for _, name in changed):
            self._has_warned = True
            (kind, name) = changed[0]
            self._run.messages.warn(
                f"the script changed {described({kind: (name,)})} after it saved, in code that a resume from that "
                "checkpoint passes over, so such a resume will differ. Save last in the body or in the epoch, and "
                "put what only draws under loop.validation()."
            )

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
