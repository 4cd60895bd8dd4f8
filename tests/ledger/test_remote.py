"""A ledger on a real S3 server on loopback, where files cannot be appended to."""

import itertools
import time
from functools import partial

import fsspec
import pytest

from lightning_det import DivergenceError
from lightning_det.cli import main
from lightning_det.ledger import writer
from tests.support.faults import Faulty
from tests.support.namespace import pl
from tests.support.processes import free_port
from tests.support.runs import AT_EPOCH_END, Recipe, prepare, train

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
    monkeypatch.setattr(writer, "_SYNC_SECONDS", seconds)
    monkeypatch.setattr("lightning_det.core.ledger._SECONDS_OF_A_PILE", 0)  # or quick steps would share an upload
    sizes = Sizes()
    train(tmp_path, Recipe(save=AT_EPOCH_END, options=OPTIONS, callbacks=lambda: [sizes]))
    assert len(set(sizes.stored)) == uploads


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_a_caching_url_works_and_gives_nothing_stale(tmp_path, s3, monkeypatch, cache):
    monkeypatch.setitem(fsspec.config.conf, cache, {"cache_storage": str(tmp_path / "cache")})
    url = f"{cache}::s3://runs/ledger"
    recipe = Recipe(save=AT_EPOCH_END, options={"ledger_dir": url})
    whole = prepare(tmp_path, recipe, "whole")
    shown = []
    whole.model.on_train_epoch_start = lambda: shown.append(main(["show", url]))
    whole.fit()
    assert shown == [0] * 3
    assert train(tmp_path, recipe, "resumed", whole.checkpoints[0]).report.verified_steps == 8


@pytest.mark.parametrize("failures", [range(1), range(1, 3)], ids=["at the start", "at two checkpoints"])
@pytest.mark.parametrize(
    ("error", "advice"),
    [(ConnectionResetError("reset"), "the connection"), (PermissionError("Access Denied"), "the right to write")],
)
def test_a_failed_upload_is_tried_again(tmp_path, s3, monkeypatch, failures, error, advice):
    upload = s3.pipe_file
    numbers = itertools.count()

    def unreliable(path, data):
        if next(numbers) in failures:
            raise error
        upload(path, data)

    monkeypatch.setattr(s3, "pipe_file", unreliable)
    with pytest.warns(UserWarning, match=f"{error}.*tried again later.*{advice}") as warned:
        source = train(tmp_path, RECIPE).checkpoints[0]
    assert sum("lightning_det:" in str(warning.message) for warning in warned) == 1
    assert train(tmp_path, RECIPE, "resumed", source).report.verified_steps == 8


def test_a_long_outage_loses_only_the_oldest_parts(tmp_path, s3, monkeypatch, small_parts):
    monkeypatch.setattr(writer, "_MOST_WAITING_PARTS", 4)
    recipe = Recipe(save=AT_EPOCH_END, options={"ledger_dir": "s3://late/ledger"})
    whole = prepare(tmp_path, recipe, "whole")
    whole.model.on_train_epoch_start = lambda: whole.trainer.current_epoch == 2 and s3.mkdir("late")
    with pytest.warns(UserWarning, match="cannot write the ledger in s3://late/ledger/"):
        whole.fit()
    assert train(tmp_path, recipe, "resumed", whole.checkpoints[1]).report.verified_steps == 4
    with pytest.warns(UserWarning, match="is missing"):
        assert train(tmp_path, recipe, "older", whole.checkpoints[0]).report.status == "unverifiable"
    s3.rm("late", recursive=True)


def test_a_store_that_hangs_is_left_alone_for_a_while(tmp_path, s3, monkeypatch):
    attempts = []

    def hang(path, data):
        attempts.append(path)
        time.sleep(1)
        raise TimeoutError

    monkeypatch.setattr(s3, "pipe_file", hang)
    with pytest.warns(UserWarning, match="TimeoutError"):
        train(tmp_path, Recipe(options=OPTIONS))
    assert len(attempts) == 2  # at the start and at the end, and at none of the 12 checkpoints
