"""The running state of torchmetrics objects, which their `state_dict` leaves out."""

from typing import Any

from torchmetrics import Metric

from lightning_det.resume.discovery import find
from lightning_det.resume.plain import pack_users_state, unpack
from lightning_det.resume.streams import users_objects

# `Running` and `MinMaxMetric` keep these in plain attributes.
_UNREGISTERED = ("_num_vals_seen", "min_val", "max_val")


def capture_metrics(trainer: Any) -> dict[str, Any]:
    saved = {}
    for name, metric in find(users_objects(trainer), Metric).items():
        unregistered = [key for key in _UNREGISTERED if key in vars(metric)]
        if metric._update_count or unregistered:
            keys = ("_update_count", *metric._defaults, *unregistered)
            saved[name] = pack_users_state({key: getattr(metric, key) for key in keys})
    return saved


def restore_metrics(trainer: Any, saved: dict[str, Any]) -> None:
    for name, metric in find(users_objects(trainer), Metric).items():
        if name in saved:
            metric._computed = None
            for key, value in unpack(saved[name], metric.device).items():
                setattr(metric, key, value)
        elif metric._update_count:
            metric.reset()
