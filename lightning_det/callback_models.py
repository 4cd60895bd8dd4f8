"""Models that callbacks hold, such as averaged weights. No step's record covers them."""

from typing import Any

from torch import nn

from lightning_det.fingerprint import fingerprint
from lightning_det.resume.discovery import attributes_of
from lightning_det.resume.streams import named_callbacks


def digests_of_callback_models(trainer: Any) -> dict[str, int]:
    """One for each model's parameters. Lightning saves rank 0's callbacks alone, so the other ranks have none."""
    trained = set(map(id, trainer.lightning_module.parameters()))
    return {
        f"{name}.{attribute}": fingerprint(parameters)
        for name, callback in (named_callbacks(trainer) if trainer.is_global_zero else {}).items()
        for attribute, model in attributes_of(callback).items()
        if isinstance(model, nn.Module)
        and (parameters := [item for item in model.parameters() if id(item) not in trained])
    }
