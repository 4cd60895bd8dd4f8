"""The callbacks and modules whose hooks a Trainer calls, under names that survive from one process to the next."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from lightning_det.objects.owners import is_from
from lightning_det.trainer.namespaces import is_a

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def named_callbacks(trainer: "Trainer", *kinds: str) -> dict[str, Any]:
    """By class, numbered from the second of a class on, so that names survive the removal of other callbacks."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks_of(trainer):
        name = type(callback).__name__
        if not kinds or is_a(callback, *(f"callbacks.{kind}" for kind in kinds)):
            named[f"{name}[{seen[name]}]" if seen[name] else name] = callback
        seen[name] += 1
    return named


def callbacks_of(trainer: "Trainer") -> list[Any]:
    return vars(trainer)["callbacks"]


def datamodule_of(trainer: "Trainer") -> Any:
    return vars(trainer).get("datamodule")


def users_objects(trainer: "Trainer") -> dict[str, Any]:
    return {"": trainer.lightning_module, "datamodule": datamodule_of(trainer), **named_callbacks(trainer)}


def is_checkpointer(callback: object) -> bool:
    return is_a(callback, "callbacks.Checkpoint")


def is_config_saver(callback: object) -> bool:
    """Whether it is the one that LightningCLI puts behind the script's own callbacks."""
    return is_from(("lightning", "pytorch_lightning"), "SaveConfigCallback", callback)


def before_checkpointers(callbacks: list[Any]) -> int:
    """The place at which Lightning would have put one more of the script's callbacks."""
    later = (number for number, item in enumerate(callbacks) if is_checkpointer(item) or is_config_saver(item))
    return next(later, len(callbacks))
