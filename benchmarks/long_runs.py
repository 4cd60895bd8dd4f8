"""What must not grow with the length of a run: the ledger of a step, host memory, and the time to resume."""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import pytorch_lightning as pl
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import models
from benchmarks.fitting import fit, repeating
from benchmarks.timing import OURS, alternate, judged, report, take_turns
from lightning_det.ledger.reader import Place, find_reference
from lightning_det.ledger.record import STEP, Record, When, group_of
from lightning_det.ledger.store import Segment, Store
from lightning_det.ledger.writer import Writer

STEPS = 100_000


def ledger() -> None:
    # A record's size depends on the number of tensors alone, so a narrow GPT-2 stands in.
    model, batch = models.gpt2(1, 8, n_embd=12)
    sizes = []
    for steps in (2, 22):
        with tempfile.TemporaryDirectory() as root:
            fit(OURS, model, repeating(*batch), max_steps=steps, default_root_dir=root)
            sizes.append(sum(part.stat().st_size for part in Path(root).rglob("*.ledger")))
    size = (sizes[1] - sizes[0]) / 20
    print(f"Ledger of GPT-2 small with AdamW: {size:.0f} bytes a step, {judged(size, 2000)}")

    with tempfile.TemporaryDirectory() as root:
        store = Store(root)
        starts = {
            f"at step {step:,}": partial(find_reference, store, _write_up_to(store, step))
            for step in (STEPS, 10 * STEPS)
        }
        report("Start of verification", alternate(starts))


def _write_up_to(store: Store, step: int) -> Place:
    """A run with a checkpoint at this step and 1,000 steps after it. Returns the checkpoint's place."""
    segment, groups = Segment.first(), {"param": group_of("param", tuple(map(str, range(100))), range(100))}
    writer = Writer(store, segment, 0, {}, print)
    writer.start_part(0)
    for batch in range(step + 1000):
        if batch == step:
            bookmark = writer.bookmark()
        writer.append(Record(When(batch, STEP, batch, 0, batch), groups))
    writer.close()
    return Place(segment, 0, step, *bookmark)


class Observer(pl.Callback):
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.resident: list[int] = []

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step in (1, STEPS):
            trainer.save_checkpoint(f"{self.folder}/{trainer.global_step}.ckpt")
        if trainer.global_step % (STEPS // 10) == 1000:
            self.resident.append(psutil.Process().memory_info().rss)


def long_epoch() -> None:
    model, (rows,) = models.one_layer()
    loader = DataLoader(TensorDataset(rows[:1].expand(len(rows) * (STEPS + 2000), -1)), len(rows), shuffle=True)

    def seconds_to_resume(step: int) -> float:
        start = time.perf_counter()
        fit(OURS, model, loader, f"{root}/{step}.ckpt", max_steps=step + 1, default_root_dir=root)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as root:
        observer = Observer(root)
        fit(OURS, model, loader, max_steps=STEPS + 1000, callbacks=[observer], default_root_dir=root)
        growth = [(size - observer.resident[0]) / 2**20 for size in observer.resident[1:]]
        print("Growth of host memory in MiB, each 10,000 steps:", *(f"{size:.1f}" for size in growth))
        timings = take_turns({f"at batch {step:,}": partial(seconds_to_resume, step) for step in (1, STEPS)}, 5)
    report("A resume in a shuffled epoch, until its first step has ended", timings)
    early, late = timings.values()
    print(f"  skipping adds {late.median - early.median:.2f} s, {judged(late.median - early.median, 2)}")
