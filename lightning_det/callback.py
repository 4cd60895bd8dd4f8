"""The callback: Lightning's hooks, wired to the parts."""

import os
from typing import TYPE_CHECKING, Any

import torch

from lightning_det.handback import Handback
from lightning_det.internals.versions import warn_if_untested
from lightning_det.kernels import explain_refusal
from lightning_det.ledger.report import Report
from lightning_det.messages import Messages
from lightning_det.mode import Mode
from lightning_det.namespaces import in_every_namespace
from lightning_det.options import Options, Policy, naming_valid_arguments
from lightning_det.resume.entry import ENTRY_KEY
from lightning_det.run import Run

if TYPE_CHECKING:
    from pytorch_lightning import Callback
else:
    Callback = type("Callback", in_every_namespace("Callback"), {})


class Deterministic(Callback):
    """Makes a run repeat and resume bit for bit, and proves each resume against a ledger of tensor hashes.

    Args:
        on_divergence: "raise" stops at any difference. "warn" reports it and trains on as a new branch. "auto"
            raises when the training itself differs in an equal environment, and warns otherwise.
        ledger_dir: A path or an fsspec URL. The default is `<default_root_dir>/lightning_det`.
        every_n_steps: Fingerprint every n-th training batch.
        per_rank_streams: Give each data-parallel rank its own dropout masks and other model-side draws.
        warn_only: As in `torch.use_deterministic_algorithms`. It leaves fused attention nondeterministic.
        fill_uninitialized_memory: As in `torch.utils.deterministic`.
        kernels: Use this package's kernels where PyTorch has no deterministic one.
        portable_dropout: Draw the same dropout masks on CPU and GPU.
    """

    @naming_valid_arguments
    def __init__(
        self,
        *,
        on_divergence: Policy = "auto",
        ledger_dir: str | os.PathLike | None = None,
        every_n_steps: int = 1,
        per_rank_streams: bool = False,
        warn_only: bool = False,
        fill_uninitialized_memory: bool = False,
        kernels: bool = True,
        portable_dropout: bool = False,
    ) -> None:
        switches: dict[str, Any] = {
            "warn_only": warn_only,
            "fill_uninitialized_memory": fill_uninitialized_memory,
            "kernels": kernels,
            "portable_dropout": portable_dropout,
        }
        self._options = Options(on_divergence, ledger_dir, every_n_steps, per_rank_streams, **switches)
        self._mode = Mode(**switches)
        self._mode.apply()
        self._run: Run | None = None
        self._handback = Handback()
        self._strategys_handbacks: list[Handback] = []

    @property
    def report(self) -> Report:
        """The outcome of the latest `fit`: `status`, `reason`, `verified_steps` and `divergence`."""
        return self._handback.latest()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}

    @property
    def state_key(self) -> str:
        return "Deterministic"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if sum(isinstance(callback, Deterministic) for callback in trainer.callbacks) > 1:
            raise ValueError("The trainer has more than one Deterministic callback. Pass only one.")
        self._assert_mode(trainer)
        handbacks, self._strategys_handbacks = [self._handback, *self._strategys_handbacks], []
        if stage == "fit":
            warn_if_untested(trainer, Messages(trainer))
            self._run = Run(trainer, self, self._options, handbacks)

    def _serve(self, trainer: Any, handback: Handback) -> None:
        """For a strategy, which needs the set-up before `setup` and has a report of its own."""
        self._assert_mode(trainer)
        self._strategys_handbacks = [handback]

    def _assert_mode(self, trainer: Any) -> None:
        for argument in self._mode.overridden_by():
            Messages(trainer).warn(f"Deterministic() overrides Trainer({argument}). Remove that argument or setting.")
        self._mode.apply()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.note_model()

    @torch.compiler.disable
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        if self._run:
            self._run.steps.take_loss(loss)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._run and self._run.can_describe(trainer, pl_module):
            checkpoint[ENTRY_KEY] = self._run.saving.entry()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._run and trainer.state.fn == "fit":
            self._run.resuming.load(checkpoint)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        explain_refusal(exception)
        self._handback.raise_in_place_of(exception, trainer.strategy)
