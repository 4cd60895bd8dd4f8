"""The examples, run as a user would run them. Others are tested with Horovod, libraries, packaging and `replay`."""

import re
import sys

import pytest

from tests.support.processes import REPOSITORY, free_port, python
from tests.support.scripts import assert_survives_a_kill

EXAMPLES = REPOSITORY / "examples"
DIGITS = EXAMPLES / "digits"


@pytest.mark.slow
def test_the_demo_prints_what_the_readme_shows(tmp_path):
    [shown] = re.findall(r"```\n(1\. Trainer.*?)```", (REPOSITORY / "README.md").read_text(), re.DOTALL)
    output = python(DIGITS / "demo.py", cwd=tmp_path)
    # Whether a gradient's last bit reaches the optimizer state depends on the machine's rounding.
    assert shown.partition("; optimizer")[0] in output


@pytest.mark.slow
@pytest.mark.parametrize("name", ["with_fabric.py", "plain.py"])
def test_survives_a_kill(tmp_path, name):
    assert_survives_a_kill(tmp_path, sys.executable, EXAMPLES / "loops" / name)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_nanogpt_survives_a_kill(tmp_path, ranks):
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher = [*torchrun, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    assert_survives_a_kill(tmp_path, sys.executable, *launcher, EXAMPLES / "nanogpt" / "train.py")


def test_nanogpt_marks_each_of_its_six_lines():
    code = (EXAMPLES / "nanogpt" / "train.py").read_text().split('"""')[2].splitlines()
    lines = [line for line in code if re.search(r"loop\b", line, re.IGNORECASE)]
    assert len(lines) == 6 and all("# +" in line for line in lines)


@pytest.mark.slow
def test_three_ranks_go_from_three_devices_to_two_and_to_one(tmp_path):
    assert_survives_a_kill(tmp_path, sys.executable, DIGITS / "train_ddp.py", arguments=[[3], [2], [1]])
