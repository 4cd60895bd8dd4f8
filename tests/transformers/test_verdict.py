"""`require`, and the verdict in the Trainer's reporting callbacks."""

import shutil

import pytest
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_det import attach
from tests.transformers.jobs import Plan, build
from tests.transformers.programs import masked

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore:lightning_det")]


class Listens(transformers.TrainerCallback):
    def __init__(self, heard):
        self.hear = heard.extend

    def on_log(self, args, state, control, logs, **_):
        self.hear(logs)


def attached(folder, report_to=(), **options):
    trainer = build(Plan(masked, folder, {"max_steps": 8, "report_to": list(report_to)}))
    return trainer, attach(trainer, **options)


def test_only_the_reporting_callbacks_get_the_verdict(tmp_path):
    attached(tmp_path)[0].train()
    trainer, _ = attached(tmp_path, ["tensorboard"], require="verified")
    heard = []
    trainer.add_callback(Listens(heard))
    trainer.train(str(tmp_path / "checkpoint-5"))

    [folder] = {file.parent for file in tmp_path.rglob("events.out.*")}
    events = EventAccumulator(str(folder)).Reload()
    names = [name for name in events.Tags()["scalars"] if "lightning_det" in name]
    assert sorted((name, event.value) for name in names for event in events.Scalars(name)) == [
        ("train/lightning_det/status/verified", 1),
        ("train/lightning_det/verified_steps", 3),
    ]
    assert "loss" in heard and "lightning_det" not in str([heard, trainer.state.log_history])


@pytest.mark.parametrize("lost", ["_lightning_det", "checkpoint-5/lightning_det.pt"])
def test_a_resume_without_proof_takes_no_step(tmp_path, lost):
    attached(tmp_path)[0].train()
    shutil.move(tmp_path / lost, tmp_path / "elsewhere")
    trainer, det = attached(tmp_path, require="restored")
    with pytest.raises(RuntimeError, match='This resume is "unverifiable"'):
        trainer.train(str(tmp_path / "checkpoint-5"))
    assert (det.report.status, trainer.state.global_step) == ("unverifiable", 5)
