"""`lightning-det run` around a library that gives its users neither the Trainer nor `ckpt_path`."""

import re
import sys
from pathlib import Path

import pytest

from tests.autoresume.commands import to_its_end

pytestmark = pytest.mark.launchers


def test_it_goes_on_in_the_second_model(tmp_path):
    command = (sys.executable, Path(__file__).with_name("forecast_script.py"))
    [whole] = re.findall("Forecasts.*", to_its_end(tmp_path / "whole", *command))
    assert "Forecasts" not in to_its_end(tmp_path, "env", "KILL_AT=10", *command, every="4", succeeds=False)
    output = to_its_end(tmp_path, *command)
    assert whole in output and "had finished" in output and "resume verified: 2 replayed steps" in output, output
