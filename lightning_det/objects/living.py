"""The objects of this process that nothing at hand refers to."""

import gc
from collections.abc import Callable
from itertools import compress
from typing import Any


def living(is_wanted: Callable[[type], bool]) -> list[Any]:
    """It looks at every object's type, so it is for use once in a run."""
    gc.collect()  # or what is found would depend on when Python last collected
    objects = gc.get_objects()
    kinds = list(map(type, objects))
    wanted = {number for number, kind in dict(zip(map(id, kinds), kinds, strict=True)).items() if is_wanted(kind)}
    return list(compress(objects, map(wanted.__contains__, map(id, kinds))))
