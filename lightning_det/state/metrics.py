"""The running state of torchmetrics objects, which their `state_dict` leaves out."""

from collections.abc import Callable
from typing import Any

from torchmetrics import Metric

from lightning_det.objects.plain import pack_users_state, unpack
from lightning_det.objects.search import find

# `Running` and `MinMaxMetric` keep these in plain attributes.
_UNREGISTERED = ("_num_vals_seen", "min_val", "max_val")


class Metrics:
    def __init__(self, roots: Callable[[], dict[str, Any]]) -> None:
        self._roots = roots

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for name, metric in find(self._roots(), Metric).items():
            unregistered = [key for key in _UNREGISTERED if key in vars(metric)]
            if metric._update_count or unregistered:
                keys = ("_update_count", *metric._defaults, *unregistered)
                state[name] = pack_users_state({key: getattr(metric, key) for key in keys})
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, metric in find(self._roots(), Metric).items():
            if name in state:
                metric._computed = None
                for key, value in unpack(state[name], metric.device).items():
                    setattr(metric, key, value)
            elif metric._update_count:
                metric.reset()
