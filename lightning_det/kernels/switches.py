"""Switching the replacements on and off for the whole process."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from torch.library import Library

from lightning_det.kernels import (  # noqa: F401 (importing a family enters its operators in the registry)
    average_pooling,
    compiler,
    counting,
    ctc,
    dropout,
    embedding,
    losses,
    max_pooling,
    median,
    metrics,
    padding,
    registry,
    resizing,
    sampling,
    scans,
    scatter,
    slow_paths,
    sparse,
    vision,
)
from lightning_det.kernels.attention import routing as attention
from lightning_det.kernels.refusals import add_way_forward

Installer = Callable[[ExitStack], None]

_installed: dict[Installer, ExitStack] = {}


class Switches(NamedTuple):
    kernels: bool
    portable_dropout: bool

    @classmethod
    def read(cls) -> "Switches":
        return cls(_install_kernels in _installed, _install_dropout in _installed)

    def write(self) -> None:
        _switch(_install_kernels, self.kernels)
        _switch(_install_dropout, self.portable_dropout)


def explain_refusal(error: BaseException) -> None:
    """If ``error`` is PyTorch refusing a nondeterministic operator, add the way forward to its message."""
    add_way_forward(error, Switches.read().kernels)


def _switch(install: Installer, on: bool) -> None:
    if on and install not in _installed:
        with ExitStack() as undo:
            install(undo)
            _installed[install] = undo.pop_all()
    elif not on and install in _installed:
        _installed.pop(install).close()


def _install_kernels(undo: ExitStack) -> None:
    registry.register(_library("aten", undo))
    attention.register(_library("aten", undo), undo)
    vision.register(_library("torchvision", undo), undo)
    slow_paths.avoid(undo)
    metrics.avoid_slow_paths(undo)
    compiler.inform(undo)


def _install_dropout(undo: ExitStack) -> None:
    dropout.register(_library("aten", undo), undo)


def _library(namespace: str, undo: ExitStack) -> Library:
    library = Library(namespace, "IMPL")
    undo.callback(library._destroy)
    return library
