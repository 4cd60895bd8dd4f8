from collections import Counter
from contextlib import contextmanager

import pytest
import torch

from lightning_det import deterministic_mode
from lightning_det.kernels import Switches, launching, registry


@pytest.fixture(autouse=True)
def stock_pytorch(nothing_leaks):
    Switches(kernels=False, portable_dropout=False).write()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def replaced(device, monkeypatch):
    """A context in which the replacements serve `device`, even the CPU. It counts the calls they take."""
    served = Counter()

    def counting(entry):
        def function(*args, **kwargs):
            result = entry.function(*args, **kwargs)
            served[entry.operator] += result is not None
            return result

        return entry._replace(function=function)

    monkeypatch.setattr(registry, "REPLACEMENTS", [counting(entry) for entry in registry.REPLACEMENTS])

    @contextmanager
    def context():
        library = torch.library.Library("aten", "IMPL")
        with deterministic_mode(kernels=device == "cuda", fill_uninitialized_memory=True):
            if device == "cpu":
                registry.register(library, "CPU")
            try:
                yield served
            finally:
                library._destroy()

    return context


@pytest.fixture
def launches(monkeypatch):
    """The modules whose Triton kernels were launched."""
    modules = []
    launch = launching.launch
    monkeypatch.setattr(launching, "launch", lambda module, *args: modules.append(module) or launch(module, *args))
    return modules
