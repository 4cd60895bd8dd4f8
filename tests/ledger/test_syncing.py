"""A power cut after a checkpoint must find the ledger that it points at."""

import os
from pathlib import Path

import pytest

from tests.support.runs import AT_EPOCH_END, Recipe, prepare


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_all_is_on_the_disk_before_each_checkpoint_is_written(tmp_path, monkeypatch):
    synced, sync, unsynced_at_saves = {}, os.fsync, []
    unsynced_after_steps = []

    def contents(path):
        return sorted(os.listdir(path)) if path.is_dir() else path.read_bytes()

    def noting(descriptor):
        sync(descriptor)
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        synced[path] = contents(path)

    def unsynced():
        ledger = tmp_path.resolve() / "lightning_det"
        return [path for path in (ledger, *ledger.rglob("*")) if synced.get(path) != contents(path)]

    monkeypatch.setattr(os, "fsync", noting)
    run = prepare(tmp_path, Recipe(save=AT_EPOCH_END), "whole")
    run.trainer.strategy.save_checkpoint = lambda *_, **__: unsynced_at_saves.append(unsynced())
    run.model.on_train_batch_end = lambda *_: unsynced_after_steps.append(unsynced())
    run.fit()
    assert unsynced_at_saves == [[]] * 3 and "lightning_det" in synced[tmp_path.resolve()]
    assert any(unsynced_after_steps)  # the control
