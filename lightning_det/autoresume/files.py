"""Writes files so that neither a kill nor a power cut leaves half of one under its name."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

_CHUNK_BYTES = 2**22


def write_json(path: Path, value: Any) -> None:
    draft = path.with_name(f"{path.name}.unfinished")
    draft.write_text(json.dumps(value, indent=1))
    sync(draft)
    draft.replace(path)
    sync_folder(path.parent)


def read_json(path: Path) -> dict[str, Any] | None:
    """None if the file is missing or damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return value if isinstance(value, dict) else None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(path: Path) -> None:
    with suppress(OSError):  # some network file systems cannot
        sync(path)


def files_of(checkpoint: Path) -> list[Path]:
    """A checkpoint is one file, or a folder of them."""
    return [path for path in (checkpoint, *sorted(checkpoint.rglob("*"))) if path.is_file()]


def digest_of(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
