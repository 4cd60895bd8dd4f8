import os
import threading
from collections import defaultdict
from itertools import count

import pytest
import torch

from lightning_det import deterministic_mode

pytest.register_assert_rewrite("tests.support")
torch.set_num_threads(1)
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # it would ask PyPI on import


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, metavar="N", help="run only every N-th case of each test")


@pytest.hookimpl(trylast=True)  # after the markers have chosen
def pytest_collection_modifyitems(config, items):
    numbers, every = defaultdict(count), config.getoption("every")
    is_left_out = {item: next(numbers[item.nodeid.partition("[")[0]]) % every for item in items}
    config.hook.pytest_deselected(items=[item for item in items if is_left_out[item]])
    items[:] = [item for item in items if not is_left_out[item]]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def nothing_leaks():
    """`Deterministic()` and `seed_everything` change the process for good, so each test gets it back as it was."""
    variables, threads = dict(os.environ), torch.get_num_threads()
    with deterministic_mode():
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.deterministic = False
        if not torch.cuda.is_available():
            os.environ.pop("CUBLAS_WORKSPACE_CONFIG")
        os.environ.pop("HOROVOD_FUSION_THRESHOLD")
        yield
    os.environ.clear()
    os.environ.update(variables)
    torch.set_num_threads(threads)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("lightning_det")]
