"""The saves of one fit. Each is a checkpoint, and a manifest with the digests of its files. Only rank 0 comes here."""

import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_det.autoresume import files
from lightning_det.autoresume.errors import FolderError

VERSION = 1
_SAVE = re.compile(r"([0-9]{6,})-step-[0-9]+\.(ckpt|json|json\.unfinished)")
_DRAFT = re.compile(r"unfinished-[0-9a-f]{16}")


@dataclass(frozen=True)
class Save:
    path: Path  # of the checkpoint
    number: int
    step: int
    is_final: bool  # whether the fit had finished
    notes: dict[str, Any]  # the host's


class Saves:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _entries(self) -> list[Path]:
        return list(self._folder.iterdir()) if self._folder.is_dir() else []

    def _numbers(self) -> dict[Path, int]:
        return {path: int(match[1]) for path in self._entries() if (match := _SAVE.fullmatch(path.name))}

    def checkpoints(self) -> list[Path]:
        """From the latest on."""
        numbers = self._numbers()
        return sorted((path for path in numbers if path.suffix == ".ckpt"), key=numbers.__getitem__, reverse=True)

    def latest_whole(self) -> tuple[Save | None, list[Path]]:
        """With the damaged checkpoints that are later."""
        damaged: list[Path] = []
        for checkpoint in self.checkpoints():
            if save := _verified(checkpoint):
                return save, damaged
            damaged.append(checkpoint)
        return None, damaged

    def new_draft(self) -> Path:
        """Its name is new, since a rank of a killed job may still be writing to an earlier one."""
        self.delete_drafts()
        draft = self._folder / f"unfinished-{secrets.token_hex(8)}"
        draft.mkdir()
        return draft

    def commit(self, written: Path, step: int, notes: dict[str, Any], *, is_final: bool) -> Save:
        """Makes a save of a checkpoint in a draft. The save exists from the last rename on."""
        parts = files.files_of(written)
        if not parts:
            raise OSError(f"no checkpoint was written to {written}")
        for part in parts:
            files.sync(part)
        for folder in {part.parent for part in parts}:
            files.sync_folder(folder)
        digests = {part.relative_to(written).as_posix(): files.digest_of(part) for part in parts}
        number = max(self._numbers().values(), default=0) + 1
        checkpoint = self._folder / f"{number:06d}-step-{step}.ckpt"
        manifest = {"version": VERSION, "final": is_final, "files": digests, "notes": notes}
        files.write_json(checkpoint.with_suffix(".json"), manifest)
        written.rename(checkpoint)
        files.sync_folder(self._folder)
        return Save(checkpoint, number, step, is_final, notes)

    def keep_only(self, numbers: Collection[int]) -> None:
        """A checkpoint goes before its manifest, without which it would look damaged."""
        for path, number in sorted(self._numbers().items()):
            if number not in numbers:
                files.delete(path)

    def delete_drafts(self) -> None:
        for path in self._entries():
            if _DRAFT.fullmatch(path.name):
                files.delete(path)


def _verified(checkpoint: Path) -> Save | None:
    manifest = files.read_json(checkpoint.with_suffix(".json"))
    if not manifest:
        return None
    refuse_newer_format(manifest, checkpoint)
    if manifest.keys() != {"version", "final", "files", "notes"}:
        return None
    for name, digest in manifest["files"].items():
        part = checkpoint / name
        if not part.is_file() or files.digest_of(part) != digest:
            return None
    number, _, step = checkpoint.stem.split("-")
    return Save(checkpoint, int(number), int(step), manifest["final"], manifest["notes"])


def refuse_newer_format(stored: dict[str, Any], path: Path) -> None:
    if stored.get("version", VERSION) != VERSION:
        raise FolderError(f"{path} was written by a newer lightning_det. Upgrade the package to go on from it.")
