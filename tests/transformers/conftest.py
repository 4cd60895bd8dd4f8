import importlib.util
import multiprocessing
import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.transformers.jobs")
# The Trainer imports these as it starts.
IMPORTED_BY_TRAINING = ["torch._dynamo", "torch._inductor.config", "torch.distributed.fsdp", "peft"]


def pytest_ignore_collect(collection_path, config):
    """Other targets must not need the libraries, nor wait for their imports."""
    suite = "gpu" if collection_path.name == "test_gpu.py" else "libraries"
    return not (config.option.markexpr == suite and importlib.util.find_spec("transformers")) or None


@pytest.fixture(scope="session", autouse=True)
def libraries_are_imported_once(request):
    """In the server from which all jobs are forked, which also serves tests/libraries."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    folders = (Path(__file__).parent, Path(__file__).parents[1] / "libraries")
    modules = {item.module.__name__ for item in request.session.items if item.path.parent in folders}
    multiprocessing.set_forkserver_preload([*IMPORTED_BY_TRAINING, *sorted(modules)])
