"""Ray Train restarts its workers in a folder of whichever node they get."""

import json
import sys

import pytest

from tests.support.processes import ON_LOOPBACK, finish, start

pytestmark = pytest.mark.launchers


def test_a_killed_worker_is_resumed_from_the_runs_storage(tmp_path):
    command = [*ON_LOOPBACK, sys.executable, "-m", "tests.launchers.ray_job", tmp_path, "whole", "disk", "s3"]
    output = finish(start(*command, AWS_EC2_METADATA_DISABLED="true", RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S="300"))
    for storage in ("disk", "s3"):
        assert f"Ledger files of {storage}: 4" in output, output
        for rank in range(2):
            whole, killed = (json.loads((tmp_path / f"{name}{rank}.json").read_text()) for name in ("whole", storage))
            assert (whole["status"], killed["status"]) == ("fresh", "verified"), killed["reason"]
            assert (killed["weights"], killed["on_node"]) == (whole["weights"], [])
