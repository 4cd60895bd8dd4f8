"""Reads what Lightning and the user have put into a checkpoint."""

from typing import Any

import fsspec
import torch

from lightning_det.core.entry import ENTRY_KEY

_NOT_THE_USERS = (
    *("epoch", "global_step", "pytorch-lightning_version", "state_dict", "loops", "callbacks", "optimizer_states"),
    *("lr_schedulers", "hyper_parameters", "datamodule_hyper_parameters", "MixedPrecision", ENTRY_KEY),
)


def users_parts(checkpoint: dict[str, Any]) -> list[Any]:
    return [
        {key: value for key, value in checkpoint.items() if key not in _NOT_THE_USERS},
        [value for key, value in checkpoint.get("state_dict", {}).items() if key.endswith("_extra_state")],
        list(checkpoint.get("callbacks", {}).values()),
    ]


def weights_in(path: Any) -> dict[str, Any]:
    """The weights in the file, before any hook has changed them. Empty where they cannot be read safely."""
    try:
        with fsspec.open(str(path), "rb", expand=False) as file:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        # Lightning's WeightAveraging stores the average as the model, and the live weights beside it.
        return dict(stored.get("current_model_state") or stored["state_dict"])
    except Exception:  # it only makes a message more precise
        return {}
