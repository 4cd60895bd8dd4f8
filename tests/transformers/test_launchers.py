"""Three ranks under the launchers that users have, killed from outside."""

import sys

import pytest

from tests.support.processes import free_port
from tests.support.scripts import assert_survives_a_kill

pytestmark = pytest.mark.libraries

SCRIPT = """\
import glob, time
import lightning_det, transformers
from tests.transformers.programs import masked

class Slowly(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        time.sleep(0.1)

transformers.set_seed(0)
arguments = dict(output_dir="out", max_steps=40, per_device_train_batch_size=4, save_steps=15, use_cpu=True)
trainer = masked(arguments, callbacks=[Slowly()])
assert trainer.args.world_size == 3
lightning_det.attach(trainer)
trainer.train(resume_from_checkpoint=bool(glob.glob("out/checkpoint-*")))
if trainer.is_world_process_zero():
    print(f"Weights: {lightning_det.fingerprint(trainer.model.state_dict()):016x}")
"""
LAUNCHERS = {
    "torchrun": "torch.distributed.run --nproc-per-node 3 --master-addr 127.0.0.1 --master-port {}",
    # Accelerate starts several CPU ranks through torchrun only under --multi_gpu, and otherwise wants MPI.
    "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 3 --main_process_port {}",
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_survives_a_kill(tmp_path, launcher):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", *LAUNCHERS[launcher].format(free_port()).split(), tmp_path / "train.py"]
    assert_survives_a_kill(tmp_path, *command)
