"""Lightning's manual collects step outputs in a list that `on_train_epoch_end` reads and then clears.

A resume needs the list in the very first epoch, before that hook has been seen to run. So the hook's code is read.
"""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from lightning_det.objects.search import attributes_of

_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric")


def emptied_at_epoch_end(listener: Any) -> Iterator[str]:
    """The lists and dicts among its attributes that the hook clears or replaces, whole or by item."""
    containers = {name for name, value in attributes_of(listener).items() if isinstance(value, list | dict)}
    for code in _reached_from(type(listener), "on_train_epoch_end"):
        subject, has_empty_list = None, False
        for instruction in dis.get_instructions(code):
            operation, name = instruction.opname, instruction.argval
            has_empty_list |= (operation, name) == ("BUILD_LIST", 0)
            empties_item = operation == "DELETE_SUBSCR" or (operation == "STORE_SUBSCR" and has_empty_list)
            if operation == "LOAD_ATTR" and name in containers:
                subject = name
            elif operation == "STORE_ATTR" and name in containers:
                yield name
            elif subject and (name == "clear" or empties_item):
                yield subject
            if operation == "POP_TOP" or operation.startswith(("STORE_", "DELETE_")):  # a statement has ended
                subject, has_empty_list = None, False


def _reached_from(kind: type, hook: str) -> Iterator[CodeType]:
    """The hook in each of the user's classes, and the methods that those name."""
    owners = [owner for owner in kind.__mro__ if owner.__module__.partition(".")[0] not in _FRAMEWORKS]
    names = [hook]
    for name in names:
        for method in (vars(owner).get(name) for owner in owners):
            if inspect.isfunction(method) and inspect.isfunction(method := inspect.unwrap(method)):
                names += [other for other in method.__code__.co_names if other not in names]
                yield method.__code__
