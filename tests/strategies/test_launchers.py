"""Three ranks under each launcher are killed, and resume exactly in new processes."""

import json
import sys

import pytest

from tests.strategies import job
from tests.support.processes import finish, free_port, on_ranks, python, start

VERIFIED = ["verified", job.KILLED_AT - job.SAVED_AT]


def outcomes(root, action):
    return [json.loads((root / f"{action}{rank}.json").read_text()) for rank in range(3)]


def assert_resumed(root, whole):
    assert not list(root.glob("kill*.json"))
    assert outcomes(root, "resume") == [[weights, *VERIFIED] for weights, _, _ in whole]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    on_ranks(job.main, root := tmp_path_factory.mktemp("whole"), "det_ddp", 3, 1, "whole")
    return outcomes(root, "whole")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["det_ddp", "det_ddp_spawn"])
def test_lightnings_launchers(tmp_path, whole, strategy):
    command = (job.__file__, tmp_path, strategy, 3, 1)
    python(*command, "kill", succeeds=False)
    assert "report verified" in python(*command, "resume")
    assert_resumed(tmp_path, whole)
    if strategy == "det_ddp_spawn":
        assert "caught 6 1 param\nreport diverged" in python(*command, "diverge")


@pytest.mark.slow
def test_torchrun_as_nodes_without_a_shared_ledger(tmp_path):
    for action in ("kill", "resume"):
        options = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=2"]
        launcher = [sys.executable, "-m", "torch.distributed.run", *options]
        nodes = [start(*launcher, f"--node-rank={n}", job.__file__, tmp_path, "det_ddp", 2, 2, action) for n in (0, 1)]
        for node in nodes:
            finish(node, succeeds=action == "resume")
    on_ranks(job.main, tmp_path, "det_ddp", 4, 1, "whole", ranks=4)
    assert_resumed(tmp_path, outcomes(tmp_path, "whole"))
    ledgers = [{folder.name for folder in tmp_path.glob(f"node{node}/*/*/rank*")} for node in (0, 1)]
    assert ledgers == [{"rank0", "rank1"}, {"rank2", "rank3"}]
