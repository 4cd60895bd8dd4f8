"""How many of the package's files a reader has to open to follow a plain resume, and one step."""

import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import lightning_det
from lightning_det import Deterministic
from tests.support.namespace import pl

PACKAGE = str(Path(lightning_det.__file__).parent)
MOST_FILES = {"resume": 137, "step": 41, "plain step": 34}


class Reach:
    """Collects the files whose functions are called."""

    def __init__(self):
        self.files = set()

    def start(self):
        sys.setprofile(self._add)

    def _add(self, frame, event, argument):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(PACKAGE) and code.co_name != "<module>":
            self.files.add(code.co_filename.removeprefix(PACKAGE))


class OneLayer(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class FollowsStep(pl.Callback):
    """Ends the profile of the resume at its first batch, and profiles a later batch."""

    def __init__(self, reach):
        self.start = reach.start

    def on_train_batch_start(self, trainer, *_):
        sys.setprofile(None)
        if trainer.global_step == 6:
            self.start()


def fit(folder, *callbacks, **options):
    pl.seed_everything(1, verbose=False)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    det = Deterministic()
    trainer = pl.Trainer(default_root_dir=folder, max_epochs=1, accelerator="cpu", callbacks=[det, *callbacks], **quiet)
    model = OneLayer()
    loader = DataLoader(torch.randn(20, 4), batch_size=2, shuffle=True)
    return det, lambda: trainer.fit(model, loader, **options)


@pytest.fixture
def reached(tmp_path):
    """The "step" is compared with its record. The "plain step" is that of a new run, and is written at once."""
    reaches = {name: Reach() for name in MOST_FILES}
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    fit(tmp_path, saver, FollowsStep(reaches["plain step"]))[1]()
    det, train = fit(tmp_path, FollowsStep(reaches["step"]), ckpt_path=tmp_path / "step=4.ckpt")
    reaches["resume"].start()
    try:
        train()
    finally:
        sys.setprofile(None)
    assert det.report.status == "verified"
    return {name: reach.files for name, reach in reaches.items()}


def test_a_resume_and_a_step_stay_within_few_files(reached):
    assert "/core/resuming.py" in reached["resume"] - reached["step"]
    assert "/core/steps.py" in reached["step"]
    for name, files in reached.items():
        assert len(files) <= MOST_FILES[name], f"A {name} enters {len(files)} files: {' '.join(sorted(files))}"
