"""The names that the script's own checkpoints have taken.

A resume repeats the steps after its save. Their checkpoints must get the names that they got before, and not new ones
beside the killed job's files, which the script would then load.
"""

import os
import shutil
from collections.abc import Iterable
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

    def link_into(self, folder: str, earlier_folder: str, paths: Iterable[str]) -> dict[str, str]:
        """Gives the run's checkpoints in an earlier start's folder a second name in this one's, and returns those.

        `paths` has further ones than were claimed. A file that cannot be linked is left out. Only rank 0 comes here.
        """
        links = {}
        for path in dict.fromkeys([*self.made, *paths]):
            if Path(path).is_relative_to(earlier_folder) and os.path.lexists(path):
                link = Path(folder) / Path(path).relative_to(earlier_folder)
                with suppress(OSError):
                    _link(Path(path), link)
                    links[path] = os.fspath(link)
        self.made += [link for link in links.values() if link not in self.made]
        return links

    def drop_link(self, path: str) -> None:
        """Called before a checkpoint is written. A write through a link would change the earlier folder's too."""
        if self._is_first_rank and path in self.made:
            for file in files.files_of(Path(path)):
                if file.lstat().st_nlink > 1:
                    file.unlink()

    def forget(self) -> None:
        self._ever = []
        self._path.unlink(missing_ok=True)


def _link(checkpoint: Path, link: Path) -> None:
    """A hard link takes no room, and leaves the earlier folder as it is. A sharded checkpoint is a folder."""
    if checkpoint.is_dir() and not checkpoint.is_symlink():
        shutil.copytree(checkpoint, link, copy_function=os.link)
    elif not (os.path.lexists(link) and os.path.samestat(link.lstat(), checkpoint.lstat())):
        link.parent.mkdir(parents=True, exist_ok=True)
        os.link(checkpoint, link, follow_symlinks=False)
