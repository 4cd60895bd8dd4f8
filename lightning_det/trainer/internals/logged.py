"""What `self.log` has summed up so far, and the metrics that callbacks and schedulers read."""

from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch

from lightning_det.objects.plain import pack, pack_users_state, unpack
from lightning_det.trainer.internals.patches import Mixin, do_nothing, mix_into, original_class
from lightning_det.trainer.namespaces import in_namespace_of
from lightning_det.trainer.phases import FitPoint, Phase

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_RESULT = "trainer.connectors.logger_connector.result"
_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "dataloader_idx")
_VALUES = ("value", "cumulated_batch_size", "_forward_cache", "_computed", "_update_count")
_SUMMING = attrgetter("reduce_fx", "metric_attribute", "on_epoch")
_PUBLISHED = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


class LoggedValues:
    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._connector = trainer._logger_connector
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._first_loop_iter_of_training: bool | None = None

    def before_validation(self) -> None:
        self._first_loop_iter_of_training = self._connector._first_loop_iter

    def _first_loop_iter_on_resume(self, point: FitPoint) -> bool | None:
        if point.phase is Phase.BATCH_START:  # a resume begins this batch again
            return False if self._epoch_loop.batch_idx > 0 else None
        return self._first_loop_iter_of_training if point.is_in_validations_end else self._connector._first_loop_iter

    def state_at(self, point: FitPoint) -> dict[str, Any]:
        connector = self._connector
        epoch_loop = self._epoch_loop
        return {
            "train": _capture_results(epoch_loop._results),
            "validation": _capture_results(epoch_loop.val_loop._results),
            "outputs": pack(list(epoch_loop.val_loop._logged_outputs)),
            "published": {name: pack_users_state(_without_text(getattr(connector, name))) for name in _PUBLISHED},
            "first_loop_iter": self._first_loop_iter_on_resume(point),
            "current_fx": connector._current_fx,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        connector = self._connector
        epoch_loop = self._epoch_loop
        device = self._trainer.strategy.root_device
        _restore_results(self._trainer, epoch_loop._results, state["train"])
        _restore_results(self._trainer, epoch_loop.val_loop._results, state["validation"])
        epoch_loop.val_loop._logged_outputs = unpack(state["outputs"], device)
        for name, metrics in state["published"].items():
            setattr(connector, name, unpack(metrics, device))
        connector._first_loop_iter = state["first_loop_iter"]
        connector._current_fx = state["current_fx"]


class ValidationLogging:
    """Where `self.log` stood inside the validation that a resume has to finish."""

    def __init__(self, trainer: "Trainer") -> None:
        self._connector = trainer._logger_connector
        self._loaded: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"first_loop_iter": self._connector._first_loop_iter, "current_fx": self._connector._current_fx}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def reenter(self) -> None:
        """Called right before that validation's last hooks."""
        self._connector._first_loop_iter = self._loaded["first_loop_iter"]
        self._connector._current_fx = self._loaded["current_fx"]


def logged_names(trainer: "Trainer") -> set[str]:
    """Asking `trainer.callback_metrics` could reduce the values over the ranks."""
    return {name for table in _PUBLISHED for name in _without_text(getattr(trainer._logger_connector, table))}


def validation_metrics(val_loop: Any) -> dict[str, torch.Tensor]:
    results = val_loop._results
    return {
        results._forked_name(result, False)[1]: result._computed
        for result in results.values()
        if isinstance(result._computed, torch.Tensor) and not result.has_reset
    }


def _capture_results(results: Any) -> dict[str, Any]:
    return {key: _capture_result(result) for key, result in results.items() if not result.has_reset}


def _capture_result(result: Any) -> dict[str, Any]:
    meta = result.meta
    values = {name: getattr(result, name, None) for name in _VALUES[0 if result.is_tensor else 2 :]}
    return {
        "options": [getattr(meta, name) for name in _OPTIONS],
        "reduce_fx": meta.reduce_fx.__name__,
        "sync": [meta.sync.should, meta.sync.rank_zero_only],
        "metric": meta.metric_attribute if not result.is_tensor else None,
        "values": pack_users_state({name: _compact(value) for name, value in values.items() if value is not None}),
    }


def _compact(value: Any) -> Any:
    return value.detach().as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else value


def _restore_results(trainer: "Trainer", results: Any, saved: dict[str, Any]) -> None:
    result_class = in_namespace_of(trainer, f"{_RESULT}._ResultMetric")
    sync_class = in_namespace_of(trainer, f"{_RESULT}._Sync")
    metadata_class = in_namespace_of(trainer, f"{_RESULT}._Metadata")
    modules = dict(trainer.lightning_module.named_modules(remove_duplicate=False))
    for result in results.values():
        result.has_reset = True
    for key, state in saved.items():
        if state["metric"] is not None and state["metric"] not in modules:
            continue
        options = dict(zip(_OPTIONS, state["options"], strict=True))
        meta = metadata_class(**options, reduce_fx=state["reduce_fx"], metric_attribute=state["metric"])
        should, rank_zero_only = state["sync"]
        meta.sync = sync_class(fn=trainer.strategy.reduce, _should=should, rank_zero_only=rank_zero_only)
        results[key] = result = result_class(meta, state["metric"] is None).to(trainer.strategy.root_device)
        vars(result).update(unpack(state["values"], trainer.strategy.root_device))
        if state["metric"] is not None:
            result.value = modules[state["metric"]]
    if restored := {key: result.meta.name for key, result in results.items() if key in saved}:
        mix_into(results, _RestoredResults, restored)  # it stays, as a later fit may be the first to log a name


class _RestoredResults(Mixin):
    """Lightning refuses a name that is logged with other options than before. Restored options give way instead.

    They lack the process group, and the user may have changed them between the runs.
    """

    _det: dict[str, str]  # by key, the names of the restored results that this run has yet to log

    @torch.compiler.disable
    def log(self, fx: str, name: str, *arguments: Any, **options: Any) -> None:
        if name in self._det.values():
            self._det_take_options(fx, name, *arguments, **options)
        super().log(fx, name, *arguments, **options)

    def _det_take_options(self, *arguments: Any, **options: Any) -> None:
        """An empty collection shows which key and which options Lightning makes of this call."""
        empty = original_class(self)(self.training)
        empty.dataloader_idx = self.dataloader_idx
        empty.update_metrics = do_nothing
        empty.log(*arguments, **options)
        for key in empty.keys() & self._det.keys():
            del self._det[key]
            if _SUMMING(empty[key].meta) == _SUMMING(self[key].meta):
                self[key].meta = empty[key].meta
            else:  # the restored sum is of another kind
                self[key] = empty[key]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The base class's method would lose a dict's items."""
        return (
            original_class(self),
            (self.training,),
            self._det_as_lightning_has_it(self.__dict__),
            None,
            iter(self.items()),
        )


def _without_text(metrics: dict[str, Any]) -> dict[str, Any]:
    """A hook may put anything into `callback_metrics`."""
    return {name: value for name, value in metrics.items() if not isinstance(value, str)}
