"""Which attributes the hooks of an epoch reset, as their code shows. It is read once in a fit, and never in a step.

Watching the hooks run cannot tell this in the first epoch: `on_train_epoch_end` has yet to clear the step outputs, and
`self.total = 0` changes nothing. With watching alone, each such program resumed wrongly from its first epoch.
"""

import dis
import inspect
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any

from lightning_det.objects.baseline import Place

_HOOKS = ("on_train_epoch_start", "on_train_epoch_end")
_FRAMEWORKS = ("torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_fabric")


def reset_by_hooks(listeners: Iterable[str], holders: Mapping[str, Any]) -> Iterator[Place]:
    """A callback's hook is handed the model, which is the holder named ""."""
    for listener in listeners:
        scope = {name: holders[name] for name in (listener, "") if name in holders}
        codes, names = list(_methods(holders.get(listener), _HOOKS)), set()
        for code in codes:
            if new := set(code.co_names) - names:
                names |= new
                scope |= {name: holder for name, holder in holders.items() if _is_reached(name, listener, names)}
                codes += [found for holder in scope.values() for found in _methods(holder, names) if found not in codes]
        yield from ((holder, name) for code in codes for name in _reset_in(code) for holder in scope)


def _is_reached(holder: str, listener: str, names: set[str]) -> bool:
    return names.issuperset(holder.removeprefix(f"{listener}.").split("."))


def _methods(holder: Any, names: Iterable[str]) -> Iterator[CodeType]:
    for owner in type(holder).__mro__:
        for name in sorted(names) if owner.__module__.partition(".")[0] not in _FRAMEWORKS else ():
            method = vars(owner).get(name) if name != "__init__" else None
            if inspect.isfunction(method) and inspect.isfunction(method := inspect.unwrap(method)):
                yield method.__code__


@lru_cache(maxsize=1024)
def _reset_in(code: CodeType) -> list[str]:
    """The attributes that it assigns, and those that it clears, whole or by item."""
    found, subject, has_empty_list = [], None, False
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        has_empty_list |= (operation, name) == ("BUILD_LIST", 0)
        empties_item = operation == "DELETE_SUBSCR" or (operation == "STORE_SUBSCR" and has_empty_list)
        if operation == "STORE_ATTR":
            found.append(name)
        elif subject and (name in ("clear", "zero_") or empties_item):
            found.append(subject)
        elif operation == "LOAD_ATTR":
            subject = name
        if operation == "POP_TOP" or operation.startswith(("STORE_", "DELETE_")):  # a statement has ended
            subject, has_empty_list = None, False
    return found
