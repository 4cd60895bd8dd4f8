"""What `check`, `replay` or `golden` asks of one run of the script, and the files through which the run answers."""

import json
import os
import threading
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

DEFAULT_STEPS = 20


@dataclass(frozen=True)
class Wanted:
    """The step of a replay, in the folder of its `branch`. `batch` is the first that is recorded from it on."""

    branch: str
    step: int
    batch: int
    # The first of the steps whose loss and gradients are shown.
    first_shown: int
    # Without one, it is looked for in `places`.
    checkpoint: str | None
    places: list[str]
    trust: bool
    save: bool
    debug: bool
    trace: bool
    # Even where that is known to change the step's bits.
    must_trace: bool = False


@dataclass(frozen=True)
class Job:
    """Positions count training batches from the start of the run. The first run works them out from `steps`."""

    folder: str
    steps: int = 0
    kernels: bool = True
    ignore_ckpt_path: bool = False
    # Files that seem deleted to the script, so that one that loads its checkpoint by itself starts anew.
    hidden: list[str] = field(default_factory=list)
    save_at: int | None = None
    stop_at: int | None = None
    # The folder of the run whose checkpoint this one resumes from, and the attributes it takes over from that run.
    resumes: str | None = None
    given_back: list[str] = field(default_factory=list)
    trace_from: int | None = None
    trace_validation: bool = False
    # What `torch.empty` holds while operators are traced.
    filler: int = 0
    replay: Wanted | None = None
    # Those of `golden`. A twin run first moves its weights by one ulp of a type whose epsilon is `nudge`.
    sketch: bool = False
    nudge: float = 0.0

    @classmethod
    def read(cls, path: str) -> "Job":
        fields = json.loads(Path(path).read_text())
        return cls(**fields | {"replay": fields["replay"] and Wanted(**fields["replay"])})

    def write(self) -> None:
        self.files.job.write_text(json.dumps(asdict(self)))

    @property
    def files(self) -> "Files":
        return Files(self.folder)

    def refuse(self, reason: str) -> NoReturn:
        """An exception could be caught by the script, which would then go on."""
        publish(self.files.refusal, reason)
        wait_to_be_killed()

    def fail(self, error: str) -> NoReturn:
        """For an error in the command's own code."""
        publish(self.files.fault, error)
        wait_to_be_killed()


class Files:
    def __init__(self, folder: str) -> None:
        self.folder = root = Path(folder)
        self.job = root / "job.json"
        self.output = root / "output.txt"
        self.progress = root / "progress.json"
        self.refusal = root / "refusal.json"
        self.fault = root / "fault.json"
        self.folders = root.parent / "folders.json"
        self.shadow = root / "shadow"
        self.ledger = root / "ledger"
        self.checkpoint = root / "checkpoint" / "midway.ckpt"
        self.scripts_root = root / "root"
        # One place for all runs, since ModelCheckpoint drops its state when its folder has changed.
        self.scripts_checkpoints = root.parent / "checkpoints"
        # Those of a replay. `debugging` has the size of the output when the debugger began.
        self.choice = root.parent / "choice.json"
        self.tracing = root / "tracing"
        self.debugging = root / "debugging.json"
        self.keyboard = root / "keyboard"
        self.saved = root / "saved.pt"

    def notes(self, rank: int) -> Path:
        return self.folder / f"notes{rank}.json"

    def trace(self, rank: int) -> Path:
        return self.folder / f"trace{rank}.json"

    def attributes(self, rank: int) -> Path:
        return self.folder / f"attributes{rank}.pt"


def publish(path: Path, value: Any) -> None:
    """The file appears whole or not at all, as the command reads it while the script runs."""
    draft = path.with_suffix(f".{os.getpid()}.draft")
    draft.write_text(json.dumps(value))
    draft.replace(path)


def wait_to_be_killed() -> NoReturn:
    """An exit would run the rest of the script, which may write its results."""
    while True:
        threading.Event().wait()
