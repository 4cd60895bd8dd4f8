"""The objects of this process that nothing at hand refers to."""

import gc
import sys
from collections.abc import Callable
from itertools import compress
from typing import Any


def _all_objects() -> list[Any]:
    gc.collect()  # or what is found would depend on when Python last collected
    objects = gc.get_objects()
    # The script has called `gc.freeze`. Its count cannot tell, since Python 3.12 freezes some objects itself.
    if id(sys.modules) not in map(id, objects):
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    return objects


def living(is_wanted: Callable[[type], bool]) -> list[Any]:
    """It looks at every object's type, so it is for use once in a run."""
    objects = _all_objects()
    kinds = list(map(type, objects))
    wanted = {number for number, kind in dict(zip(map(id, kinds), kinds, strict=True)).items() if is_wanted(kind)}
    return list(compress(objects, map(wanted.__contains__, map(id, kinds))))
