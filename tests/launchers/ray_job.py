"""Ray Train's recipe for Lightning, on two workers: whole, and with a worker that is killed once.

`python -m tests.launchers.ray_job FOLDER whole disk s3` does those runs. Ray listens on every interface and looks for a
route to the internet, so start it through `ON_LOOPBACK`.
"""

import json
import os
import signal
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import lightning.pytorch as pl
import pyarrow.fs
import ray
import ray.train.lightning
import ray.train.torch
import torch
from moto.server import ThreadedMotoServer
from torch.utils.data import DataLoader

from lightning_det import Deterministic, fingerprint

S3_PORT = 9000


class Model(pl.LightningModule):
    def __init__(self, dies_at):
        super().__init__()
        self.dies_at = dies_at
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))

    def training_step(self, batch):
        if (self.global_step, self.global_rank) == (self.dies_at, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def train(config):
    from lightning_det.ledger import writer

    writer._SYNC_SECONDS = 0  # stands for steps that take longer than the time between two uploads
    checkpoint = ray.train.get_checkpoint()
    pl.seed_everything(1)
    model = Model(None if checkpoint else config["dies_at"])
    loader = DataLoader(torch.randn(24, 4), 2, shuffle=True)
    det = Deterministic()
    trainer = pl.Trainer(
        max_epochs=3,
        accelerator="cpu",
        strategy=ray.train.lightning.RayDDPStrategy(),
        plugins=[ray.train.lightning.RayLightningEnvironment()],
        callbacks=[ray.train.lightning.RayTrainReportCallback(), det],
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    with checkpoint.as_directory() if checkpoint else nullcontext() as folder:
        ray.train.lightning.prepare_trainer(trainer).fit(
            model, loader, ckpt_path=folder and f"{folder}/checkpoint.ckpt"
        )
    outcome = {
        "status": det.report.status,
        "reason": det.report.reason,
        "weights": fingerprint(model.state_dict()),
        "on_node": [str(path) for path in Path.cwd().rglob("*.ledger")],
    }
    Path(f"{config['outcome']}{trainer.global_rank}.json").write_text(json.dumps(outcome))


def bucket():
    ThreadedMotoServer("127.0.0.1", S3_PORT, verbose=False).start()
    access = {"access_key": "test", "secret_key": "test", "region": "us-east-1", "allow_bucket_creation": True}
    files = pyarrow.fs.S3FileSystem(endpoint_override=f"http://127.0.0.1:{S3_PORT}", **access)
    files.create_dir("runs")
    return {"storage_path": "runs", "storage_filesystem": files}


def fit(folder, name):
    """Ray may not have taken in the latest epoch's checkpoint when a worker dies, so the kill follows two epochs."""
    storage = bucket() if name == "s3" else {"storage_path": f"{folder}/runs"}
    result = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"dies_at": None if name == "whole" else 15, "outcome": f"{folder}/{name}"},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(name=name, failure_config=ray.train.FailureConfig(1), **storage),
    ).fit()
    stored = result.filesystem.get_file_info(pyarrow.fs.FileSelector(f"{result.path}/lightning_det", recursive=True))
    print(f"Ledger files of {name}:", sum(file.extension == "ledger" for file in stored))


def main(folder, *names):
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as node:  # a socket's path must be short
        ray.init(
            num_cpus=3, include_dashboard=False, object_store_memory=2**27, _node_ip_address="127.0.0.1", _temp_dir=node
        )
        for name in names:
            fit(folder, name)
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
