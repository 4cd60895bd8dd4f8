"""The tests run in the Lightning namespace that the variable LIGHTNING names."""

import importlib
import os

pl = importlib.import_module(os.environ.get("LIGHTNING", "pytorch_lightning"))
