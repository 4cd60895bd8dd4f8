"""Changes the behaviour of one object for a while, and leaves its class alone."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

_ABSENT = object()


@contextmanager
def shadowed(target: Any, **attributes: Any) -> Iterator[None]:
    """Gives one object attributes that hide those of its class."""
    own = vars(target)
    earlier = {name: own.get(name, _ABSENT) for name in attributes}
    own.update(attributes)
    try:
        yield
    finally:
        for name, value in earlier.items():
            del own[name]
            if value is not _ABSENT:
                own[name] = value


def overriding(target: Any, **methods: Callable[..., Any]) -> AbstractContextManager[None]:
    """Overrides methods of one object. Each override gets the method that it hides as its first argument."""
    return shadowed(target, **{name: partial(method, getattr(target, name)) for name, method in methods.items()})
