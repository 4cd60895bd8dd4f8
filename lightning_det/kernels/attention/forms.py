"""What follows from the *form* of a call is worked out once: from its options, and from its tensors' shapes, strides,
dtypes, devices and alignments. A short sequence takes the GPU less time than it takes Python to work out its launches.
"""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from torch import Tensor

_REMEMBERED_FORMS = 1024

Result = TypeVar("Result")


class OnceForEachForm(Generic[Result]):
    """Remembers the results of a function of tensors and then options. A result must hold none of the tensors."""

    def __init__(self, function: Callable[..., Result]) -> None:
        self.anew = function
        self.results: dict[Hashable, Result] = {}

    def __call__(self, tensors: tuple[Tensor | None, ...], options: tuple[Any, ...]) -> Result:
        layouts = [
            None if each is None else (each.shape, each.stride(), each.dtype, each.device, each.data_ptr() % 16)
            for each in tensors
        ]
        form = options, *layouts
        result = self.results.get(form)
        if result is None:
            if len(self.results) >= _REMEMBERED_FORMS:
                self.results.clear()
            result = self.results[form] = self.anew(*tensors, *options)
        return result
