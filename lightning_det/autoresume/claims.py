"""The names that the script's own checkpoints have taken.

A resume repeats the steps after its save. Their checkpoints must get the names that they got before, and not new ones
beside the killed job's files, which the script would then load.
"""

from contextlib import suppress
from pathlib import Path

from lightning_det.autoresume import files


class Claims:
    def __init__(self, fit: Path, at_save: list[str], *, is_first_rank: bool) -> None:
        self._path = fit / "claims.json"
        self._is_first_rank = is_first_rank
        self._ever: list[str] = (files.read_json(self._path) or {}).get("paths", []) if is_first_rank else []
        self.made = list(at_save)  # by the run up to its present step

    def is_from_later_step(self, path: str) -> bool:
        """Only rank 0 knows."""
        return path in self._ever and path not in self.made

    def add(self, path: str) -> None:
        """Called before the file is written."""
        if path not in self.made:
            self.made.append(path)
        if self._is_first_rank and path not in self._ever:
            self._ever.append(path)
            with suppress(OSError):  # at worst, a later start gives the file another name
                files.write_json(self._path, {"paths": self._ever})

    def forget(self) -> None:
        self._ever = []
        self._path.unlink(missing_ok=True)
