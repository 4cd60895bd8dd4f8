"""Which attributes a method assigns, as its code shows. Code is read once in a fit, and never in a step.

Watching a method run cannot tell this in time. In the first epoch, `on_train_epoch_end` has yet to clear the step
outputs and `self.total = 0` changes nothing, so that every such program would resume wrongly from there.
"""

import dis
import inspect
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

_RESETS = ("clear", "zero_", "fill", "fill_")
_FRAMEWORKS = ("torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_fabric")


def methods_of(holder: Any, names: Iterable[str]) -> Iterator[CodeType]:
    for owner in type(holder).__mro__:
        for name in sorted(names) if owner.__module__.partition(".")[0] not in _FRAMEWORKS else ():
            method = vars(owner).get(name) if name != "__init__" else None
            if inspect.isfunction(method) and inspect.isfunction(method := inspect.unwrap(method)):
                yield method.__code__


@lru_cache(maxsize=1024)
def assigned_in(code: CodeType) -> list[str]:
    """The attributes that it assigns, and those that it clears or fills, whole or by item."""
    found, subject = [], None
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation == "STORE_ATTR":
            found.append(name)
        elif subject and (name in _RESETS or operation in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")):
            found.append(subject)
        elif operation == "LOAD_ATTR":
            subject = name
        if operation == "POP_TOP" or operation.startswith(("STORE_", "DELETE_")):  # a statement has ended
            subject = None
    return found
