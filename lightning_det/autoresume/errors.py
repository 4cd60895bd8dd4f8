"""The error of a folder that a job must not use."""

from lightning_det.ledger.text import plain


class FolderError(RuntimeError):
    def __str__(self) -> str:
        return f"lightning_det: {plain(self.args[0])}"
