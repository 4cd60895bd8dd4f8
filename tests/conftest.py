import os
import signal
import sys
import threading

import pytest
import torch

from lightning_det import deterministic_mode

pytest_plugins = ["tests.thinning", "tests.support.programs", "tests.support.speed"]
pytest.register_assert_rewrite("tests.support")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # it would ask PyPI on import
if not hasattr(torch.jit, "script"):  # torch_geometric needs it on import, and its tests are then skipped
    sys.modules["torch_geometric"] = None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def small_parts(monkeypatch):
    """A short run then has as many ledger files as a long one: each step begins another."""
    monkeypatch.setattr("lightning_det.ledger.writer._PART_BYTES", 1)


@pytest.fixture(autouse=True)
def nothing_leaks():
    """`Deterministic()` and `seed_everything` change the process for good, so each test gets it back as it was."""
    variables, threads = dict(os.environ), torch.get_num_threads()
    with deterministic_mode():
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.deterministic = False
        os.environ.pop("HOROVOD_FUSION_THRESHOLD")
        yield
    os.environ.clear()
    os.environ.update(variables)
    torch.set_num_threads(threads)
    if torch._dynamo.pgo.get_code_state():  # one test's dynamic sizes would excuse the differences of the next
        torch.compiler.reset()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("lightning_det")]
