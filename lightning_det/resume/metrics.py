"""The running state of torchmetrics objects, which their `state_dict` leaves out."""

from typing import Any

from torchmetrics import Metric

from lightning_det.resume.discovery import find
from lightning_det.resume.plain import pack_users_state, unpack
from lightning_det.resume.streams import users_objects


def capture_metrics(trainer: Any) -> dict[str, Any]:
    return {
        name: pack_users_state({key: getattr(metric, key) for key in ("_update_count", *metric._defaults)})
        for name, metric in find(users_objects(trainer), Metric).items()
        if metric._update_count
    }


def restore_metrics(trainer: Any, saved: dict[str, Any]) -> None:
    for name, metric in find(users_objects(trainer), Metric).items():
        if name in saved:
            metric._computed = None
            for key, value in unpack(saved[name], metric.device).items():
                setattr(metric, key, value)
        elif metric._update_count:
            metric.reset()
