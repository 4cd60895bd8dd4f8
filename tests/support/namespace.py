"""The tests run in the Lightning namespace that the variable LIGHTNING names."""

import importlib
import os

pl = importlib.import_module(os.environ.get("LIGHTNING", "pytorch_lightning"))
DeterministicDDPStrategy = importlib.import_module(
    f"lightning_det.strategies.{pl.__name__.partition('.')[0]}"
).DeterministicDDPStrategy
