"""The callback: Lightning's hooks, wired to the parts."""

import os
import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from lightning_det.autoresume.folder import folder_at
from lightning_det.core.job_options import DEFAULT_INTERVAL
from lightning_det.core.messages import Messages
from lightning_det.core.options import Options, Policy, Requirement, naming_valid_arguments
from lightning_det.kernels import explain_refusal
from lightning_det.ledger.report import Report
from lightning_det.mode import Mode, refuse_xla
from lightning_det.trainer.fit import Fit
from lightning_det.trainer.internals.loops import follow_loops
from lightning_det.trainer.internals.versions import warn_if_untested
from lightning_det.trainer.listeners import callbacks_of
from lightning_det.trainer.namespaces import base_in_every_namespace
from lightning_det.trainer.shared_report import SharedReport, is_spawning

if TYPE_CHECKING:
    from pytorch_lightning import Callback, LightningModule, Trainer
else:
    Callback = base_in_every_namespace("Callback")

_BUILT = ("_options", "_mode", "_fit", "_shared_report", "_folder", "_strategys_reports", "_originals_reports")
# Lightning gives these to each callback for a run. They are bound to the module, which a pickle would then hold.
_LENT = ("log", "log_dict")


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
        steps_after_stop: Once a stop signal's checkpoint is safe, train up to this many more steps, so that its
            resume can be verified. They end before a validation, an epoch's end or a save. The resume repeats them.
        track: Attribute paths from the module, to be saved for each rank, restored in place and compared.
        ignore: Batch fields, metrics and buffers, by the names that a divergence gives them, that are not compared.
        branch: Names a deliberate change. The first resume under a new name accepts it, and later ones are verified.
        require: "verified" or "restored". A resume that reaches less raises a RuntimeError, as soon as that is known.
        autoresume: A folder in which each fit saves itself and keeps its ledger. The next start goes on from there.
        autoresume_every: The steps between those saves, or a time such as "90s", "15m" or "2h".
    """

    __module__ = "lightning_det"  # pickles and saved configurations get the name that lasts
    state_key = "Deterministic"
    _originals_reports: Sequence[SharedReport] = ()  # of the callbacks that this one is a copy of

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
        steps_after_stop: int = 0,
        track: Sequence[str] = (),
        ignore: Sequence[str] = (),
        branch: str | None = None,
        require: Requirement | None = None,
        autoresume: str | os.PathLike | None = None,
        autoresume_every: int | str = DEFAULT_INTERVAL,
    ) -> None:
        options = Options(
            on_divergence,
            ledger_dir,
            every_n_steps,
            per_rank_streams,
            warn_only=warn_only,
            fill_uninitialized_memory=fill_uninitialized_memory,
            kernels=kernels,
            portable_dropout=portable_dropout,
            steps_after_stop=steps_after_stop,
            track=track,
            ignore=ignore,
            branch=branch,
            require=require,
            autoresume=autoresume,
            autoresume_every=autoresume_every,
        )
        self._build(options, Report())
        self._mode.apply()

    def _build(self, options: Options, report: Report) -> None:
        self._options = options
        self._mode = Mode(
            options.warn_only, options.fill_uninitialized_memory, options.kernels, options.portable_dropout
        )
        self._fit: Fit | None = None
        # Spawned ranks get this callback, and with it the folder's count of fits.
        self._folder = folder_at(options.autoresume) if options.autoresume else None
        self._shared_report = SharedReport(report)
        self._strategys_reports: list[SharedReport] = []

    @property
    def report(self) -> Report:
        """The outcome of the latest `fit`: `status`, `reason`, `verified_steps` and `divergence`."""
        return self._shared_report.latest()

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, since `save_hyperparameters` may put the callback into every checkpoint."""
        if is_spawning():
            return vars(self) | {"_fit": None}
        of_subclass = {name: value for name, value in vars(self).items() if name not in _BUILT + _LENT}
        return of_subclass | {"_plain": {"options": dict(vars(self._options)), "report": dict(vars(self.report))}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if plain := vars(self).pop("_plain", None):
            self._build(Options(**plain["options"]), Report(**plain["report"]))

    def __copy__(self) -> "Deterministic":
        return self._fill_copy(type(self).__new__(type(self)), self.__getstate__())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Deterministic":
        copy = memo[id(self)] = type(self).__new__(type(self))
        return self._fill_copy(copy, deepcopy(self.__getstate__(), memo))

    def _fill_copy(self, copy: "Deterministic", state: dict[str, Any]) -> "Deterministic":
        """Libraries copy the callbacks that they are given, and the user reads the original's report."""
        copy.__setstate__(state)
        copy._mode = self._mode
        copy._originals_reports = [self._shared_report, *self._originals_reports]
        return copy

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        if sum(isinstance(callback, Deterministic) for callback in callbacks_of(trainer)) > 1:
            raise ValueError("The trainer has more than one Deterministic callback. Pass only one.")
        self._assert_mode(trainer)
        reports = [self._shared_report, *self._originals_reports, *self._strategys_reports]
        self._strategys_reports = []
        if stage == "fit":
            refuse_xla(trainer.strategy.root_device)
            warn_if_untested(trainer, Messages(trainer.is_global_zero))
            self._fit = Fit(trainer, self, self._options, reports)
            follow_loops(self._fit)

    def _serve(self, trainer: "Trainer", report: SharedReport) -> None:
        """For a strategy, which needs the set-up before `setup` and has a report of its own."""
        self._assert_mode(trainer)
        self._strategys_reports = [report]

    def _serve_command(self, changed: Callable[[Options], Options]) -> None:
        """For `check`, `replay` and `golden`, which change some of the script's options."""
        self._options = changed(self._options)
        self._mode = replace(self._mode, kernels=self._options.kernels)

    def _assert_mode(self, trainer: "Trainer") -> None:
        """Lightning turns the Trainer's arguments into PyTorch's flags, so a script's own line looks the same."""
        for change, argument in self._mode.overridden_flags():
            Messages(trainer.is_global_zero).warn(
                f"Deterministic() switches {change}. Remove what sets it: a line of the script, or Trainer({argument})."
            )
        self._mode.apply()

    def on_after_setup(self, *arguments: Any, **options: Any) -> None:
        """Only Fabric calls this."""
        warnings.warn(
            "lightning_det: Deterministic() does nothing as a callback of Fabric: it saves no state and verifies no "
            "resume there. Pass it to a Trainer, or write the loop with DeterministicLoop.",
            stacklevel=2,
        )

    def on_init_end(self, *arguments: Any, **options: Any) -> None:
        """Only Hugging Face's Trainer calls this, or `on_train_begin` for a callback that was added later."""
        raise TypeError(
            "Deterministic() is a callback for Lightning. For a transformers.Trainer, take it out of the callbacks "
            "and call lightning_det.attach(trainer)."
        )

    on_train_begin = on_init_end

    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._fit:
            self._fit.model_is_ready()

    @torch.compiler.disable
    def on_before_backward(self, trainer: "Trainer", pl_module: "LightningModule", loss: torch.Tensor) -> None:
        if self._fit:
            self._fit.run.steps.take_loss(loss)

    def on_save_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        if self._fit:
            self._fit.save(trainer, pl_module, checkpoint)

    def on_load_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        if self._fit and trainer.state.fn == "fit":
            self._fit.load(checkpoint)

    def on_exception(self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException) -> None:
        explain_refusal(exception)
        self._shared_report.raise_in_place_of(exception, trainer.strategy)
