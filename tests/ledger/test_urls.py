"""URLs whose host or account is no part of their file system's paths."""

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from lightning_det.cli import main
from lightning_det.diagnose.stored.ledgers import Folder
from tests.support.runs import AT_EPOCH_END, Recipe, prepare, train


class WithAccounts(MemoryFileSystem):
    """Takes `accounts://container@account/path` apart as Azure's file system does. Each account has its own files."""

    protocol = "accounts"
    is_reachable = True

    def __init__(self, account):
        if not self.is_reachable:
            raise ConnectionRefusedError
        super().__init__()
        self.store = {}
        self.pseudo_dirs = [""]

    @classmethod
    def _strip_protocol(cls, path):
        parts = fsspec.utils.infer_storage_options(path)
        return (f"/{parts['username']}{parts['path']}" if "username" in parts else parts["path"]).rstrip("/")

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"account": fsspec.utils.infer_storage_options(url)["host"]}


@pytest.fixture(autouse=True)
def accounts():
    fsspec.register_implementation("accounts", WithAccounts, clobber=True)
    WithAccounts.clear_instance_cache()


def test_the_commands_and_the_messages_keep_the_account(tmp_path, capsys):
    url = "accounts://dataset@lab.example.net/runs/ledger"
    recipe = Recipe(save=AT_EPOCH_END, options={"ledger_dir": url})
    source = train(tmp_path, recipe).checkpoints[0]
    assert train(tmp_path, recipe, "resumed", source).report.verified_steps == 8
    assert main(["show", str(source), "--ledger-dir", url]) == main(["diff", url, url]) == 0
    assert f"{url}/20" in (shown := capsys.readouterr().out) and "verified, 8 steps" in shown

    other = Recipe(options={"ledger_dir": url.replace("lab", "home")})
    with pytest.warns(UserWarning, match="accounts://dataset@home.example.net/runs/ledger/.* is missing"):
        train(tmp_path, other, "blind", source)


@pytest.mark.parametrize("start", ["accounts://dataset@lab.net", "accounts://box@lab.net", "memory://top"])
def test_a_folders_neighbours_have_its_address(start):
    folder = Folder(f"{start}/a/b/")
    assert (folder.child("c").location, folder.parent.parent.location) == (f"{start}/a/b/c", start)


def test_a_store_that_is_down_at_the_start_is_called_again(tmp_path, monkeypatch):
    monkeypatch.setattr(WithAccounts, "is_reachable", False)
    recipe = Recipe(save=AT_EPOCH_END, options={"ledger_dir": "accounts://box@lab/ledger"})
    whole = prepare(tmp_path, recipe, "whole")
    whole.model.on_train_epoch_end = lambda: setattr(WithAccounts, "is_reachable", True)
    with pytest.warns(UserWarning, match="ConnectionRefusedError"):
        whole.fit()
    assert train(tmp_path, recipe, "resumed", whole.checkpoints[0]).report.verified_steps == 8
