"""A ledger on a real S3 server on loopback, where files cannot be appended to."""

from functools import partial

import fsspec
import pytest

from lightning_det import DivergenceError
from lightning_det.ledger import writer
from tests.support.faults import Faulty
from tests.support.namespace import pl
from tests.support.processes import free_port
from tests.support.runs import AT_EPOCH_END, Recipe, train

OPTIONS = {"ledger_dir": "s3://runs/ledger é"}
RECIPE = Recipe(save=AT_EPOCH_END, options=OPTIONS)


@pytest.fixture
def s3(monkeypatch):
    s3fs, port = pytest.importorskip("s3fs"), free_port()
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    access = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "test", "secret": "test"}
    monkeypatch.setitem(fsspec.config.conf, "s3", access | {"client_kwargs": {"region_name": "eu-west-1"}})
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    s3fs.S3FileSystem.clear_instance_cache()
    store = fsspec.filesystem("s3")
    store.mkdir("runs")
    yield store
    store.invalidate_cache()
    store.rm("runs", recursive=True)
    server.stop()


def test_verifies_and_catches_a_difference(tmp_path, s3):
    source = train(tmp_path, RECIPE).checkpoints[0]
    assert not (tmp_path / "lightning_det").exists()
    assert train(tmp_path, RECIPE, "resumed", source).report.verified_steps == 8
    with pytest.raises(DivergenceError, match="step 6"):
        train(tmp_path, Recipe(partial(Faulty, "grad"), options=OPTIONS), "diverged", source)
    s3.rm(s3.find("runs"))
    with pytest.warns(UserWarning, match="s3://runs/ledger é/.* is missing"):
        assert train(tmp_path, RECIPE, "blind", source).report.status == "unverifiable"


class Sizes(pl.Callback):
    def __init__(self):
        self.stored = []

    def on_train_batch_start(self, *arguments):
        store = fsspec.filesystem("s3")
        store.invalidate_cache()
        self.stored.append(store.du("runs"))


@pytest.mark.parametrize(("seconds", "uploads"), [(0, 12), (60, 3)])
def test_uploads_by_the_clock_and_at_each_checkpoint(tmp_path, s3, monkeypatch, seconds, uploads):
    monkeypatch.setattr(writer, "_UPLOAD_SECONDS", seconds)
    sizes = Sizes()
    train(tmp_path, Recipe(save=AT_EPOCH_END, options=OPTIONS, callbacks=lambda: [sizes]))
    assert len(set(sizes.stored)) == uploads
