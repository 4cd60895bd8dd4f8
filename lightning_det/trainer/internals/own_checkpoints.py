"""Lets the script's ModelCheckpoint callbacks go on under `autoresume` as if the job had never been killed."""

import os
from typing import TYPE_CHECKING, Any

from lightning_det.autoresume.claims import Claims
from lightning_det.autoresume.saver import Saver
from lightning_det.trainer.internals.patches import Mixin, Patches
from lightning_det.trainer.listeners import named_callbacks

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

# A ModelCheckpoint's state lacks this path. Without it, `save_last` writes another checkpoint than it would have.
_LATEST = "_last_checkpoint_saved"
_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path", _LATEST)


class OwnCheckpoints:
    def __init__(self, trainer: "Trainer", saver: Saver, patches: Patches) -> None:
        self._trainer = trainer
        self._save = saver.resumed
        claimed = self._save.notes["claims"] if self._save else []
        self.claims = Claims(saver.path, claimed, is_first_rank=trainer.is_global_zero)
        self._checkpointers = named_callbacks(trainer, "ModelCheckpoint")
        for name, checkpointer in self._checkpointers.items():
            patches.apply(name, checkpointer, _Checkpointer, self)

    def notes(self) -> dict[str, Any]:
        latest = {each.state_key: os.fspath(getattr(each, _LATEST)) for each in self._checkpointers.values()}
        return {"claims": list(self.claims.made), "latest": latest}

    def is_taken(self, path: str, exists: bool) -> bool:
        """Whether a ModelCheckpoint must look for another name. If not, it writes that file next."""
        path = os.path.abspath(path)
        if exists and not self._trainer.strategy.broadcast(self.claims.is_from_later_step(path)):
            return True
        self.claims.add(path)
        return False

    def state_for(self, checkpointer: Any, state: dict[str, Any]) -> dict[str, Any]:
        """For this start's folder, which may have a logger's next version or a new time in its name.

        Lightning would forget the best score then, and the script would find none of the checkpoints there.
        """
        if not self._save:
            return state
        state = state | {_LATEST: self._save.notes["latest"].get(checkpointer.state_key, "")}
        folder = checkpointer.dirpath
        earlier_folder = state.get("dirpath")
        if not earlier_folder or earlier_folder == folder:
            return state
        links = self._trainer.strategy.broadcast(self._link(state, earlier_folder, folder))
        if self._save.is_final:  # the script is told the paths that it was told at the fit's end
            return state | {"dirpath": folder}

        def moved(path: str) -> str:
            link = links.get(os.path.abspath(path))
            return os.path.join(folder, os.path.relpath(link, folder)) if link else path

        scores = {moved(path): score for path, score in state["best_k_models"].items()}
        return state | {name: moved(state[name]) for name in _PATHS} | {"best_k_models": scores, "dirpath": folder}

    def _link(self, state: dict[str, Any], earlier_folder: str, folder: str) -> dict[str, str]:
        if not self._trainer.is_global_zero or "://" in earlier_folder or "://" in folder:
            return {}
        paths = [os.path.abspath(path) for path in (*map(state.get, _PATHS), *state["best_k_models"]) if path]
        return self.claims.link_into(os.path.abspath(folder), os.path.abspath(earlier_folder), paths)


class _Checkpointer(Mixin):
    _det: OwnCheckpoints

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = self._det.state_for(self, state)
        super().load_state_dict(state)
        setattr(self, _LATEST, state.get(_LATEST, getattr(self, _LATEST)))

    def _save_checkpoint(self, trainer: "Trainer", filepath: Any) -> None:
        self._det.claims.drop_link(os.path.abspath(filepath))
        super()._save_checkpoint(trainer, filepath)

    def file_exists(self, filepath: Any, trainer: "Trainer") -> bool:
        return self._det.is_taken(os.fspath(filepath), super().file_exists(filepath, trainer))
