"""Which attributes the hooks of an epoch reset, in their own code or in the methods that they name."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lightning_det.objects.assignments import assigned_in, methods_of
from lightning_det.objects.baseline import Place

_HOOKS = ("on_train_epoch_start", "on_train_epoch_end")


def reset_by_hooks(listeners: Iterable[str], holders: Mapping[str, Any]) -> Iterator[Place]:
    """A callback's hook is handed the model, which is the holder named ""."""
    for listener in listeners:
        scope = {name: holders[name] for name in (listener, "") if name in holders}
        codes = list(methods_of(holders.get(listener), _HOOKS))
        names: set[str] = set()
        for code in codes:
            if new := set(code.co_names) - names:
                names |= new
                scope |= {name: holder for name, holder in holders.items() if _is_reached(name, listener, names)}
                codes += [
                    found for holder in scope.values() for found in methods_of(holder, names) if found not in codes
                ]
        yield from ((holder, name) for code in codes for name in assigned_in(code) for holder in scope)


def _is_reached(holder: str, listener: str, names: set[str]) -> bool:
    """The code may reach the last of several steps by a key, or in a loop."""
    steps = re.sub(r"\[.*?\]", "", holder.removeprefix(f"{listener}.")).split(".")
    return names.issuperset(steps[:-1] or steps)
