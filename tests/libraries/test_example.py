"""The examples that need Hugging Face's libraries, run as a user would run them."""

import sys

import pytest

from tests.support.processes import REPOSITORY
from tests.support.scripts import assert_survives_a_kill

pytestmark = pytest.mark.libraries


@pytest.mark.parametrize("script", ["streaming/train.py", "distilgpt2/finetune.py", "hugging_face/sft_lora.py"])
def test_survives_a_kill(tmp_path, script):
    hub = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": str(int("streaming" in script))}
    hub["HF_HUB_DISABLE_TELEMETRY"] = "1"
    assert_survives_a_kill(tmp_path, sys.executable, REPOSITORY / "examples" / script, **hub)
