"""Tells the user's code from that of the libraries around it."""

import os
import sysconfig
from functools import cache
from pathlib import PurePath
from typing import Literal

Owner = Literal["user", "library", "lightning", "torch", "lightning_det"]

_PACKAGE = PurePath(__file__).parents[1]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_STAND_INS = ("lightning_det.kernels", "lightning_det.data")
_LIGHTNING = ("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning", "torchmetrics")


@cache
def owner_of(module: str, file: str) -> Owner:
    """Python's own code counts as torch's, and so do this package's kernels and loaders, which stand in for it."""
    top = module.partition(".")[0]
    if PurePath(file).is_relative_to(_PACKAGE):
        return "torch" if module.startswith(_STAND_INS) else "lightning_det"
    if top in _LIGHTNING:
        return "lightning"
    installed = f"-packages{os.sep}" in file
    if top == "torch" or file.startswith("<frozen") or (file.startswith(_STANDARD_LIBRARY) and not installed):
        return "torch"
    return "library" if installed else "user"
