"""The user's objects under a Trainer, by the names with which `track` and `ignore` may start."""

from typing import TYPE_CHECKING, Any

from lightning_det.objects.baseline import Change
from lightning_det.objects.owners import is_defined_in
from lightning_det.trainer.internals.names import MODULE_BOOKKEEPING
from lightning_det.trainer.listeners import datamodule_of, named_callbacks
from lightning_det.trainer.namespaces import is_lightnings

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

# `should_stop` is saved with the position.
_LIGHTNINGS_OWN = (*MODULE_BOOKKEEPING, "should_stop", "log", "log_dict")


def roots_of(trainer: "Trainer") -> dict[str, Any]:
    callbacks = named_callbacks(trainer).items()
    found = {
        "": trainer.lightning_module,
        "datamodule": datamodule_of(trainer),
        **_numbered("train_dataloader", _loaders_of(trainer.fit_loop)),
        **_numbered("val_dataloader", _loaders_of(trainer.fit_loop.epoch_loop.val_loop)),
        **_numbered("optimizer", trainer.optimizers),
        **_numbered("scheduler", _schedulers(trainer)),
        **{name.replace("[", "_").removesuffix("]"): item for name, item in callbacks if not _is_built_in(item)},
    }
    return {name: value for name, value in found.items() if value is not None}


def is_loader(name: str) -> bool:
    return name.startswith(("train_dataloader", "val_dataloader"))


def _schedulers(trainer: "Trainer") -> list[Any]:
    return [config.scheduler for config in trainer.lr_scheduler_configs]


def torchs_schedulers(trainer: "Trainer") -> list[Any]:
    """The schedulers that Lightning saves whole, since torch's `state_dict` has all their attributes."""
    return list(filter(_has_torchs_state_dict, _schedulers(trainer)))


def _has_torchs_state_dict(scheduler: Any) -> bool:
    return getattr(scheduler.state_dict, "__module__", None) == "torch.optim.lr_scheduler"


def _numbered(name: str, values: list[Any]) -> dict[str, Any]:
    return {f"{name}_{number}" if number else name: value for number, value in enumerate(values)}


def _loaders_of(loop: Any) -> list[Any]:
    return loop._combined_loader.flattened if loop._combined_loader is not None else []


def _is_built_in(callback: object) -> bool:
    return is_lightnings(type(callback)) or is_defined_in(("lightning_det",), type(callback))


def is_lightnings_change(change: Change) -> bool:
    """Whether it is in Lightning's own attributes, or in a hook that `Hooks.muted` has set to None."""
    key = change.place.key
    if not (change.place.holder and change.place.holder.form == "object"):
        return False
    is_muted_hook = (
        key.startswith("on_") and change.value is None and callable(getattr(change.place.holder.kind, key, None))
    )
    return is_muted_hook or key in _LIGHTNINGS_OWN
