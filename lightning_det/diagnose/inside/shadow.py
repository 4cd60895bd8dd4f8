"""Turns what the script writes to the user's folders into a copy in the job's folder, which the script reads back.

It stands in front of Python's own file functions. The user's files seem to stay when the script deletes them.
"""

import builtins
import errno
import io
import os
import pathlib
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, update_wrapper
from typing import Any

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_DESCRIPTORS = ("dir_fd", "src_dir_fd", "dst_dir_fd")
_state = threading.local()


class _StandIn:
    """Like the built-in function that it replaces, it does not become a method in a class."""

    def __init__(self, original: Callable[..., Any], wrapper: Callable[..., Any], keyword: str) -> None:
        update_wrapper(self, original)
        self._original, self._wrapper, self._keyword = original, wrapper, keyword

    def __reduce__(self) -> str:
        return self._original.__name__

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if not arguments and self._keyword in options:
            arguments = (options.pop(self._keyword),)
        is_path = arguments and isinstance(arguments[0], str | bytes | os.PathLike)
        if getattr(_state, "is_inside", False) or not is_path or any(options.get(key) for key in _DESCRIPTORS):
            return self._original(*arguments, **options)
        _state.is_inside = True
        try:
            return self._wrapper(self._original, *arguments, **options)
        finally:
            _state.is_inside = False


def _put_in_place(stand_ins: dict[int, _StandIn]) -> None:
    """Modules that were imported earlier keep the originals, under other names or as default arguments."""
    names = sys.stdlib_module_names - set(sys.builtin_module_names)  # the import system calls the built-in ones
    modules = filter(None, map(sys.modules.get, names))
    # Python 3.10's pathlib keeps them in a class.
    for holder in (builtins, *modules, *filter(None, [getattr(pathlib, "_NormalAccessor", None)])):
        for name, value in list(vars(holder).items()):
            if id(value) in stand_ins:
                setattr(holder, name, stand_ins[id(value)])
    for method in vars(tempfile._TemporaryFileCloser).values():  # type: ignore[attr-defined]
        if defaults := getattr(method, "__defaults__", None):
            method.__defaults__ = tuple(stand_ins.get(id(value), value) for value in defaults)


class _Entries:
    """What `os.scandir` gives, for a folder and its copy together."""

    def __init__(self, entries: list[os.DirEntry[Any]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[os.DirEntry[Any]]:
        return self

    def __next__(self) -> os.DirEntry[Any]:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def close(self, *exception: Any) -> None:
        pass

    __exit__ = close


class Shadow:
    """`protected` tells for some folders whether they are the user's. The innermost one around a path decides."""

    def __init__(self, folder: str, protected: dict[str, bool]) -> None:
        self._folder = folder
        self._rules = sorted(((os.path.join(path, ""), rule) for path, rule in protected.items()), reverse=True)
        self._real_folder = lru_cache(maxsize=4096)(os.path.realpath)

    def install(self) -> None:
        wrappers: list[tuple[Any, tuple[str, ...], Callable[..., Any], str]] = [
            (io, ("open",), self._open, "file"),
            (os, ("open",), self._open_descriptor, "path"),
            (os, ("stat", "lstat", "access", "readlink", "chdir"), self._look, "path"),
            (os, ("listdir",), self._list, "path"),
            (os, ("scandir",), self._scan, "path"),
            (os, ("mkdir",), self._make_folder, "path"),
            (os, ("chmod", "chown", "utime", "truncate"), self._change, "path"),
            (os, ("remove", "unlink", "rmdir"), self._remove, "path"),
            (shutil, ("rmtree",), self._remove, "path"),
            (os, ("rename", "replace", "link"), self._move, "src"),
            (os, ("symlink",), self._link, "src"),
        ]
        stand_ins = {}
        for owner, names, wrapper, keyword in wrappers:
            for name in names:
                stand_in = _StandIn(original := getattr(owner, name), wrapper, keyword)
                stand_in.__module__ = owner.__name__  # where a pickle finds it
                for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                    able.update([stand_in] * (original in able))
                stand_ins[id(original)] = stand_in
        _put_in_place(stand_ins)

    def path_to_write(self, path: Any) -> Any:
        """For a library that opens a file without Python."""
        return _StandIn(str, lambda _, given: self._writable(given, keep=False), "")(path)

    def _copy_of(self, path: Any) -> str | None:
        """None outside the user's folders. A link is not followed, but those above it are."""
        text = os.fsdecode(path)
        folder, name = os.path.split(text if os.path.isabs(text) else os.path.join(os.getcwd(), text))
        real = os.path.normpath(os.path.join(self._real_folder(folder), name))
        is_protected = next(rule for start, rule in self._rules if os.path.join(real, "").startswith(start))
        return self._folder + real if is_protected and os.fspath(path) else None

    def _readable(self, path: Any) -> Any:
        copy = self._copy_of(path)
        return copy if copy and os.path.lexists(copy) and not os.path.isdir(path) else path

    def _followed(self, path: Any) -> Any:
        """A link may lead to a file that has a copy."""
        found = self._readable(path)
        if os.path.islink(found) and (copy := self._readable(real := os.path.realpath(found))) != real:
            return copy
        return found

    def _writable(self, path: Any, *, keep: bool) -> Any:
        """With `keep`, the copy begins with the contents of the user's file."""
        real = os.path.realpath(self._readable(path))
        is_device = os.path.exists(real) and not (os.path.isfile(real) or os.path.isdir(real))
        if is_device or not (copy := self._copy_of(real)):
            return self._readable(path)
        os.makedirs(copy if os.path.isdir(real) else os.path.dirname(copy), exist_ok=True)
        if keep and os.path.isfile(real) and not os.path.lexists(copy):
            shutil.copy2(real, copy)
        return copy

    def _new_entry(self, path: Any) -> Any:
        if copy := self._copy_of(path):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
        return copy or path

    def _open(self, original: Any, path: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if options.get("opener"):  # which decides by itself what it opens
            _state.is_inside = False
            return original(path, mode, *arguments, **options)
        is_writing = any(letter in mode for letter in "wax+")
        path = self._writable(path, keep="a" in mode or "r" in mode) if is_writing else self._followed(path)
        return original(path, mode, *arguments, **options)

    def _open_descriptor(self, original: Any, path: Any, flags: int, *arguments: Any, **options: Any) -> Any:
        keep = not flags & (os.O_TRUNC | os.O_EXCL)
        path = self._writable(path, keep=keep) if flags & _WRITING_FLAGS else self._followed(path)
        return original(path, flags, *arguments, **options)

    def _look(self, original: Any, path: Any, *arguments: Any, **options: Any) -> Any:
        return original(self._readable(path), *arguments, **options)

    def _layers(self, path: Any) -> list[Any]:
        copy = self._copy_of(os.path.realpath(path))
        return [*filter(os.path.isdir, [path]), copy] if copy and os.path.isdir(copy) else [path]

    def _list(self, original: Any, path: Any) -> list[Any]:
        return list(dict.fromkeys(name for layer in self._layers(path) for name in original(layer)))

    def _scan(self, original: Any, path: Any) -> Any:
        if (layers := self._layers(path)) == [path]:
            return original(path)
        entries: dict[Any, os.DirEntry[Any]] = {}
        for entry in (entry for layer in layers for entry in original(layer)):
            entries.setdefault(entry.name, entry)
        return _Entries(list(entries.values()))

    def _make_folder(self, original: Any, path: Any, *arguments: Any, **options: Any) -> None:
        """A folder that the run itself made is no obstacle."""
        if copy := self._copy_of(path):
            os.makedirs(copy, exist_ok=True)
        else:
            original(path, *arguments, **options)

    def _change(self, original: Any, path: Any, *arguments: Any, **options: Any) -> None:
        original(self._writable(path, keep=True), *arguments, **options)

    def _remove(self, original: Any, path: Any, *arguments: Any, **options: Any) -> None:
        copy = self._copy_of(path)
        if not copy and original.__name__ == "rmtree" and self._holds_protected(path):
            return
        with suppress(*[FileNotFoundError] * bool(copy and os.path.lexists(path))):
            original(copy or path, *arguments, **options)

    def _holds_protected(self, folder: Any) -> bool:
        start = os.path.join(os.path.realpath(os.fsdecode(folder)), "")
        return any(rule and inner.startswith(start) for inner, rule in self._rules)

    def _move(self, original: Any, source: Any, dst: Any, **options: Any) -> None:
        if copy := self._copy_of(source):
            if not os.path.lexists(copy) and not os.path.lexists(source):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), source)
            source = copy if os.path.lexists(copy) else self._writable(source, keep=True)
        original(source, self._new_entry(dst), **options)

    def _link(self, original: Any, source: Any, dst: Any, *arguments: Any, **options: Any) -> None:
        if self._copy_of(dst):
            source = self._readable(os.path.abspath(os.path.join(os.path.dirname(dst), source)))
        original(source, self._new_entry(dst), *arguments, **options)
