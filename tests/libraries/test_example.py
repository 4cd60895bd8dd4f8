"""`examples/streaming`, run as a user would run it."""

import sys

import pytest

from tests.support.processes import REPOSITORY
from tests.support.scripts import assert_survives_a_kill

pytestmark = pytest.mark.libraries


def test_a_shuffled_stream_with_workers_survives_a_kill(tmp_path):
    script = REPOSITORY / "examples" / "streaming" / "train.py"
    assert_survives_a_kill(tmp_path, sys.executable, script, HF_HOME=str(tmp_path / "cache"))
