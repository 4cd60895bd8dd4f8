"""Says whose code a class or a function is: the user's, a library's, a framework's or Python's own."""

import os
import sys
import sysconfig
from functools import cache, lru_cache
from pathlib import PurePath
from types import FunctionType
from typing import Literal

Owner = Literal["user", "library", "lightning", "torch", "lightning_det"]

_PACKAGE = PurePath(__file__).parents[1]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_STAND_INS = ("lightning_det.kernels", "lightning_det.data")
_LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")
# Not even where they run from a checkout, outside site-packages.
_NEVER_THE_USERS = (*_LIGHTNING, "lightning_det", "litdata", "torch")
# The objects of these packages belong to one process or job, or another component saves them.
_FRAMEWORKS = (
    *(*_LIGHTNING, "lightning_det", "torchmetrics"),
    *("torch.distributed", "torch.nn.parallel", "torch._dynamo", "torch.jit", "torch.profiler", "torch.cuda"),
    *("accelerate", "deepspeed", "horovod", "tqdm", "rich", "wandb", "mlflow", "torch.utils.tensorboard", "fsspec"),
    "sqlalchemy",
)
# A subclass of one of these counts as the framework's too, unlike a subclass of a module or a callback.
_FRAMEWORK_BASES = ("Metric", "Logger", "Checkpoint", "ProgressBar", "Strategy", "Trainer")


def is_defined_in(packages: tuple[str, ...], kind: type) -> bool:
    return f"{kind.__module__}.".startswith(tuple(f"{package}." for package in packages))


def is_from(packages: tuple[str, ...], name: str, value: object) -> bool:
    """Like `isinstance` for the class `name` of those packages, but needs no import and ignores a fake `__class__`."""
    return any(base.__name__ == name and is_defined_in(packages, base) for base in type(value).__mro__)


def is_standard_class(kind: type) -> bool:
    """Whether the class comes from Python's standard library."""
    return str(kind.__module__).partition(".")[0] in sys.stdlib_module_names


def is_framework_class(kind: type) -> bool:
    if is_defined_in(_FRAMEWORKS, kind):
        return True
    return any(base.__name__ in _FRAMEWORK_BASES and is_defined_in(_FRAMEWORKS, base) for base in kind.__mro__)


def is_host_class(kind: type) -> bool:
    """Whether the class is this package's, or a host's trainer or logger, which leads to everything."""
    if is_defined_in(("lightning_det",), kind):
        return True
    bases = (base for base in kind.__mro__ if base.__name__ in ("Trainer", "Logger"))
    return any("lightning" in str(base.__module__) or is_defined_in(("transformers",), base) for base in bases)


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return _is_users_module(kind.__module__, getattr(module, "__file__", None) or "")


def is_users_function(function: FunctionType) -> bool:
    return _is_users_module(str(function.__module__), function.__code__.co_filename)


@lru_cache(maxsize=4096)
def _is_users_module(module: str, file: str) -> bool:
    """The answer decides which generators are found, and so enters keys. Any change here is a new format."""
    package = module.partition(".")[0]
    is_installed = "-packages" in file or package in _NEVER_THE_USERS
    return not is_installed and package not in sys.stdlib_module_names


@cache
def owner_of(module: str, file: str) -> Owner:
    """Whose line of code a report points at.

    The file decides here, so that a line of a decorator from the standard library is never shown as the user's.
    Python's own code counts as torch's, and so do this package's kernels and loaders, which stand in for torch's.
    """
    package = module.partition(".")[0]
    if PurePath(file).is_relative_to(_PACKAGE):
        return "torch" if module.startswith(_STAND_INS) else "lightning_det"
    if package in (*_LIGHTNING, "lightning_utilities", "torchmetrics"):
        return "lightning"
    is_installed = f"-packages{os.sep}" in file
    if package == "torch" or file.startswith("<frozen") or (file.startswith(_STANDARD_LIBRARY) and not is_installed):
        return "torch"
    return "library" if is_installed else "user"
