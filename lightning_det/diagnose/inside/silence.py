"""Switches a logger off in place, so that the script's own references to it are silent too."""

import os
from typing import Any


class _Nothing:
    """Takes any use, such as `experiment.config.update(...)` or `experiment["loss"].append(...)`."""

    def __getattr__(self, name: str) -> "_Nothing":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments: Any, **options: Any) -> "_Nothing":
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __iter__(self) -> Any:
        return iter(())

    __getitem__ = __enter__ = __call__

    def __exit__(self, *error: Any) -> None:
        pass


class _SilentLogger:
    name, version, group_separator = "check", 0, "/"

    def __init__(self, kind: type, folder: str) -> None:
        self._kind = kind
        self.save_dir = self.log_dir = self.root_dir = folder

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Scripts ask `isinstance(self.logger, TensorBoardLogger)`."""
        return self._kind

    def __getattr__(self, name: str) -> _Nothing:
        return getattr(_Nothing(), name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _SilentLogger, (self._kind, self.save_dir)


def silence(logger: Any, folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    if (kind := type(logger)) is not _SilentLogger:
        logger.__class__ = _SilentLogger
        # What the logger was given stays readable, but must not hide what is silent here.
        for name in ("experiment", "log_metrics", "log_hyperparams", "save", "finalize"):
            vars(logger).pop(name, None)
        _SilentLogger.__init__(logger, kind, folder)
