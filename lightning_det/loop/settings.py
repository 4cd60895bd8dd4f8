"""The numbers of optimizers and schedulers. The code before a pass may change them, and a resume runs it again."""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from lightning_det.core.host import Host
from lightning_det.objects.search import find

_Settings = dict[tuple[int | str, str], Any]  # by a group's number or a scheduler's name, and the key


class OptimizerSettings:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._schedulers: dict[str, Any] = {}
        self._before_passes: list[_Settings] = []  # as the code before each pass of the epoch found them
        self._at_pass_start: _Settings = {}
        self._as_loaded: _Settings = {}

    def find_schedulers(self) -> None:
        self._schedulers = find(self._host.roots(), LRScheduler, [self._host.model])

    def _tables(self) -> dict[int | str, dict[str, Any]]:
        groups = [group for optimizer in self._host.optimizers() for group in optimizer.param_groups]
        return dict([*enumerate(groups), *((name, vars(item)) for name, item in self._schedulers.items())])

    def _present(self) -> _Settings:
        tables = self._tables().items()
        return {(name, key): value for name, table in tables for key, value in table.items() if _is_number(value)}

    def _plain(self) -> _Settings:
        return {place: float(value) if isinstance(value, float) else value for place, value in self._present().items()}

    def _set(self, settings: _Settings) -> None:
        tables = self._tables()
        for (name, key), value in settings.items():
            tables[name][key] = value

    def begin_epoch(self) -> None:
        self._before_passes = [self._plain()]

    def begin_pass(self) -> None:
        self._at_pass_start = self._plain()

    def end_pass(self) -> None:
        self._before_passes.append(self._plain())

    def go_before_pass(self, saved: Any, number: int) -> None:
        self._as_loaded = self._as_loaded or self._present()
        self._set({place: value for place, value in saved["before_passes"][number].items() if place in self._as_loaded})

    def state_dict(self) -> dict[str, Any]:
        return {"before_passes": list(self._before_passes), "at_pass_start": self._at_pass_start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Where the script's code has come to another number than in the run that saved, that change stays."""
        self._before_passes = list(state["before_passes"])
        self._at_pass_start = state["at_pass_start"]
        repeated = [place for place, value in self._present().items() if value == self._at_pass_start.get(place)]
        self._set({place: self._as_loaded[place] for place in repeated if place in self._as_loaded})


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or type(value) is int
