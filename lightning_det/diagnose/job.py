"""What `check` asks of one run of the script, and the files through which the run answers."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

DEFAULT_STEPS = 20


@dataclass(frozen=True)
class Job:
    """Positions count training batches from the start of the run. The first run works them out from `steps`."""

    folder: str
    steps: int
    kernels: bool
    ignore_ckpt_path: bool = False
    save_at: int | None = None
    stop_at: int | None = None
    # The folder of the run whose checkpoint this one resumes from, and the attributes it takes over from that run.
    resumes: str | None = None
    given_back: list[str] = field(default_factory=list)
    trace_from: int | None = None
    trace_validation: bool = False
    # What `torch.empty` holds while operators are traced.
    filler: int = 0

    @classmethod
    def read(cls, path: str) -> "Job":
        return cls(**json.loads(Path(path).read_text()))

    def write(self) -> None:
        self.files.job.write_text(json.dumps(asdict(self)))

    @property
    def files(self) -> "Files":
        return Files(self.folder)


class Files:
    def __init__(self, folder: str) -> None:
        self.folder = root = Path(folder)
        self.job = root / "job.json"
        self.output = root / "output.txt"
        self.progress = root / "progress.json"
        self.ledger = root / "ledger"
        self.checkpoint = root / "checkpoint" / "midway.ckpt"
        self.scripts_root = root / "root"
        # One place for all runs, since ModelCheckpoint drops its state when its folder has changed.
        self.scripts_checkpoints = root.parent / "checkpoints"

    def notes(self, rank: int) -> Path:
        return self.folder / f"notes{rank}.json"

    def trace(self, rank: int) -> Path:
        return self.folder / f"trace{rank}.json"

    def attributes(self, rank: int) -> Path:
        return self.folder / f"attributes{rank}.pt"


def publish(path: Path, value: Any) -> None:
    """The file appears whole or not at all, as `check` reads it while the script runs."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(value))
    draft.replace(path)
