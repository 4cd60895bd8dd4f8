"""The Trainer's checkpoint folders: this package's file in them, and which of them are whole."""

import json
import os
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from lightning_det.core.entry import ENTRY_FILE, ENTRY_KEY, STATE_FILE, Entry, entry_in
from lightning_det.core.messages import Messages

# This file lies in a folder while `enable_jit_checkpoint` writes it.
_UNFINISHED_FILE = "checkpoint-is-incomplete.txt"
_NAME = re.compile(r"checkpoint-(\d+)")


def write_entry(folder: str, entry: Entry) -> None:
    unfinished = Path(folder, f"{ENTRY_FILE}.tmp")
    torch.save({ENTRY_KEY: entry}, unfinished)
    unfinished.replace(Path(folder, ENTRY_FILE))


def read_entry(folder: str) -> Entry | None:
    path = Path(folder, ENTRY_FILE)
    return entry_in(torch.load(path, map_location="cpu", weights_only=True), folder) if path.exists() else None


def mark_as_unfinished(folder: str) -> None:
    """Before a folder is written again. Its old last file would make it look whole after a kill."""
    for name in (STATE_FILE, ENTRY_FILE):
        Path(folder, name).unlink(missing_ok=True)


def whole_checkpoint(wanted: Any, output_dir: str, messages: Messages) -> Any:
    """What to resume from in place of `wanted`, which is a folder or True. None means from the start."""
    candidates = _candidates(wanted, Path(output_dir))
    whole = next(filter(_is_whole, candidates), None)
    if not candidates or whole == candidates[0]:
        return wanted
    if not whole and candidates[0].parent.resolve() != Path(output_dir).resolve():
        raise ValueError(
            f"{wanted} is half written or holds only a model, and no earlier checkpoint lies beside it. "
            "Resume from another folder, or load its model with from_pretrained and train without a checkpoint."
        )
    instead = f"resumes from {whole}" if whole else "starts from step 0, as there is no earlier one"
    messages.warn(f"the checkpoint {candidates[0]} is half written, so this run {instead}.")
    return whole and os.fspath(whole)


def _candidates(wanted: Any, output_dir: Path) -> list[Path]:
    """The wanted folder and those before it, from the latest on. Empty if the Trainer would not have named it so."""
    if wanted is True:
        return _latest_first(output_dir)
    siblings = _latest_first(Path(wanted).parent)
    return siblings[siblings.index(Path(wanted)) :] if Path(wanted) in siblings else []


def _latest_first(parent: Path) -> list[Path]:
    folders = [path for path in parent.glob("checkpoint-*") if _NAME.fullmatch(path.name) and path.is_dir()]
    return sorted(folders, key=lambda path: int(path.name.partition("-")[2]), reverse=True)


def _is_whole(folder: Path) -> bool:
    try:
        json.loads((folder / STATE_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    entry = folder / ENTRY_FILE
    return not (folder / _UNFINISHED_FILE).exists() and (not entry.exists() or zipfile.is_zipfile(entry))
