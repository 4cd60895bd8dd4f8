"""Gives the shadow's paths to the common libraries that open files without Python."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial, wraps
from types import ModuleType
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from lightning_det import imports
from lightning_det.diagnose.guard.operations import Operations

# Takes a path, and the call's later positional arguments and its keywords. Gives the path to use.
_Choice = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def divert_libraries(operations: Operations) -> None:
    libraries = _Libraries(operations)
    for name in ("torch", "safetensors", "tokenizers", "pyarrow", "h5py", "sqlite3"):
        imports.when_imported(name, partial(_adjust, getattr(libraries, name)), ExitStack())


def _adjust(divert: Callable[[ModuleType], None], module: ModuleType, undo: ExitStack) -> None:
    divert(module)


def _divert(holder: Any, name: str, position: int, keyword: str, choose: _Choice) -> None:
    """Wraps the function `name`, so that `choose` replaces the path that it gets at `position` or as `keyword`."""
    original = getattr(holder, name)

    def chosen(path: Any, later: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if isinstance(path, str | bytes | os.PathLike):
            with suppress(FileNotFoundError):  # no such folder, which the library reports in its own way
                return choose(path, later, options)
        return path

    @wraps(original, updated=())
    def diverted(*arguments: Any, **options: Any) -> Any:
        if len(arguments) > position:
            later = arguments[position + 1 :]
            arguments = (*arguments[:position], chosen(arguments[position], later, options), *later)
        elif keyword in options:
            options[keyword] = chosen(options[keyword], (), options)
        return original(*arguments, **options)

    setattr(holder, name, diverted)


class _Libraries:
    def __init__(self, operations: Operations) -> None:
        self._operations = operations

    def _read(self, path: Any, *_: Any) -> Any:
        return self._operations.path_to_read(path)

    def _written(self, path: Any, *_: Any) -> Any:
        return self._operations.path_to_write(path, keep=False)

    def _by_mode(self, path: Any, later: tuple[Any, ...], options: dict[str, Any]) -> Any:
        mode = later[0] if later else options.get("mode")
        if mode in (None, "r", "rb"):
            return self._read(path)
        if mode in ("x", "w-"):
            return self._operations.path_to_make(path)
        return self._operations.path_to_write(path, keep=mode != "w")

    def _database(self, name: Any, *_: Any) -> Any:
        if os.fsdecode(name) == ":memory:":
            return name
        if not os.fsdecode(name).startswith("file:"):
            return self._with_journals(os.fsdecode(name))
        address = urlsplit(os.fsdecode(name))
        path = unquote(address.path)
        query = parse_qs(address.query)
        if path == ":memory:" or query.get("mode") == ["memory"]:
            return name
        is_read_only = query.get("mode") == ["ro"] or query.get("immutable") == ["1"]
        path = self._read(path) if is_read_only else self._with_journals(path)
        return f"file:{quote(path)}?{address.query}"

    def _with_journals(self, database: str) -> str:
        """Copies the journals, which may hold the latest transactions, and hides their originals for good."""
        for suffix in ("-wal", "-journal"):
            self._operations.detach(os.path.realpath(database) + suffix)
        return self._operations.path_to_write(database, keep=True)

    def torch(self, torch: ModuleType) -> None:
        _divert(torch.serialization._open_zipfile_writer_file, "__init__", 1, "name", self._written)
        _divert(torch.UntypedStorage, "from_file", 0, "filename", self._read)  # torch.load(mmap=True)
        _divert(torch._C.ScriptModule, "save", 1, "filename", self._written)
        _divert(torch._C.ScriptFunction, "save", 1, "filename", self._written)
        _divert(torch._C, "import_ir_module", 1, "filename", self._read)

    def safetensors(self, safetensors: ModuleType) -> None:
        _divert(safetensors, "serialize_file", 1, "filename", self._written)
        _divert(safetensors, "safe_open", 0, "filename", self._read)

    def tokenizers(self, tokenizers: ModuleType) -> None:
        _divert(tokenizers.Tokenizer, "save", 1, "path", self._written)
        _divert(tokenizers.Tokenizer, "from_file", 0, "path", self._read)
        tokenizers.Tokenizer.from_file = staticmethod(tokenizers.Tokenizer.from_file)

    def pyarrow(self, pyarrow: ModuleType) -> None:
        """Hugging Face's datasets writes its cache through Python, and reads it back with `memory_map`."""
        _divert(pyarrow, "memory_map", 0, "path", self._by_mode)

    def h5py(self, h5py: ModuleType) -> None:
        _divert(h5py.File, "__init__", 1, "name", self._by_mode)

    def sqlite3(self, sqlite3: ModuleType) -> None:
        _divert(sqlite3, "connect", 0, "database", self._database)
        _divert(sqlite3.dbapi2, "connect", 0, "database", self._database)
