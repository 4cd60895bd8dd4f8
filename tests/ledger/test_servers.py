"""A ledger on real FTP and SFTP servers."""

import shutil
from functools import partial
from types import SimpleNamespace

import fsspec
import pytest

from lightning_det import DivergenceError
from lightning_det.cli import main
from lightning_det.ledger.store import Store
from tests.ledger import servers
from tests.strategies.configurations import recipe, with_strategy
from tests.support.faults import Faulty
from tests.support.namespace import pl
from tests.support.processes import on_ranks
from tests.support.runs import AT_EPOCH_END, Recipe, train
from tests.trainer.test_stops import with_kill

PASSWORD_ONLY = {"look_for_keys": False, "allow_agent": False}


@pytest.fixture(params=["ftp", "sftp"])
def server(request, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "sftp", PASSWORD_ONLY)
    (folder := tmp_path / "served").mkdir()
    with getattr(servers, request.param)(folder) as (port, hang_up):
        url = f"{request.param}://{servers.USER}:{servers.PASSWORD}@127.0.0.1:{port}/my runs/ledger é"
        yield SimpleNamespace(url=url, folder=folder / "my runs" / "ledger é", hang_up=hang_up)


def on(server, model=Recipe.model, **fields):
    return Recipe(model, save=AT_EPOCH_END, options={"ledger_dir": server.url}, **fields)


def test_verifies_and_catches_a_difference(tmp_path, server, capsys):
    source = train(tmp_path, on(server)).checkpoints[0]
    assert train(tmp_path, on(server), "resumed", source).report.verified_steps == 8
    with pytest.raises(DivergenceError, match="step 6"):
        train(tmp_path, on(server, partial(Faulty, "grad")), "diverged", source)
    assert len(list(server.folder.rglob("diverged"))) == 1
    assert main(["show", str(source), "--ledger-dir", server.url]) == 0
    assert "8 steps" in (shown := capsys.readouterr().out) and servers.PASSWORD not in shown
    shutil.rmtree(server.folder)
    with pytest.warns(UserWarning, match=r"ftp://me@127.0.0.1:\d+/my runs/ledger é/.* is missing"):
        assert train(tmp_path, on(server), "blind", source).report.status == "unverifiable"


def test_a_server_that_hangs_up_is_called_again(tmp_path, server):
    idle = on(server, callbacks=lambda: [pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: server.hang_up())])
    source = train(tmp_path, idle).checkpoints[0]
    plain = Store(server.url).fs
    server.hang_up()
    with pytest.raises(Exception):  # noqa: B017 - the control: fsspec's own connection is dead
        plain.mkdir("/another")
    assert train(tmp_path, idle, "resumed", source).report.verified_steps == 8


def test_a_wrong_password_is_not_shown(server, capsys):
    assert main(["show", server.url.replace(servers.PASSWORD, "barley")]) == 2
    assert "cannot open" in (said := capsys.readouterr().err) and "barley" not in said


def test_a_file_is_read_as_it_is_now_and_only_up_to_the_limit(server):
    store = Store(server.url)
    store.replace(path := f"{store.root}/a/file", b"short")
    assert store.read(path, 2**16) == b"short"
    (server.folder / "a" / "file").write_bytes(data := bytes(range(256)) * 4096)
    assert (store.read(path, 2**16), store.read(path, 2**24)) == (data[: 2**16], data)


def test_half_an_upload_leaves_the_earlier_one(server, monkeypatch):
    store = Store(server.url)
    store.replace(path := f"{store.root}/file", b"earlier")
    upload = type(store.fs).pipe_file

    def break_off(fs, path, data):
        upload(fs, path, data[:2])
        raise KeyboardInterrupt

    monkeypatch.setattr(type(store.fs), "pipe_file", break_off)
    with pytest.raises(KeyboardInterrupt):
        store.replace(path, b"earlier and later")
    assert store.read(path, 99) == b"earlier"


def on_three(url, **trainer):
    fsspec.config.conf["sftp"] = PASSWORD_ONLY
    return with_strategy(recipe(options={"ledger_dir": url}, save={"every_n_train_steps": 3}, **trainer), "det_ddp")


def until_killed(root, url):
    train(root, with_kill(on_three(url)))


def resumes(root, url):
    report = train(root, on_three(url), "resumed", root / "whole" / "0000.ckpt").report
    return report.status, report.verified_steps


@pytest.mark.slow
def test_three_ranks_are_killed_and_resumed(tmp_path, server):
    assert on_ranks(until_killed, tmp_path, server.url) == [None] * 3
    assert on_ranks(resumes, tmp_path, server.url) == [("verified", 3)] * 3
