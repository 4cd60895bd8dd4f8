"""A forked worker must not free what its parent has dropped, as pinned memory would abort it."""

import subprocess
import sys

import pytest

ON_CPU = """
import gc, os, sys
from lightning_det.hashing.forks import keep_garbage_in_parent

class Cycle:
    def __init__(self, name):
        self.name, self.itself = name, self

    def __del__(self):
        print(self.name, "freed in the", "parent" if os.getpid() == parent else "child", flush=True)

def allocate():
    return [[] for _ in range(100_000)]

parent = os.getpid()
os.register_at_fork(after_in_child=allocate)
if sys.argv[1] != "unguarded":
    keep_garbage_in_parent()
if sys.argv[1] == "collector off":
    gc.disable()
gc.collect()
Cycle("inherited")
if not os.fork():
    Cycle("own")
    gc.collect()
    print("child collects:", gc.isenabled(), flush=True)
    os._exit(0)
os.wait()
gc.collect()
print("parent collects:", gc.isenabled())
"""

ON_GPU = """
import gc, sys, torch
from lightning_det.hashing import Hasher, cuda

if sys.argv[1] == "unguarded":
    cuda.keep_garbage_in_parent = lambda: None
gc.disable()
cycle = [Hasher()]
cycle += [cycle[0].submit([torch.ones(8, device="cuda")]).result(), cycle]
del cycle
print(*torch.utils.data.DataLoader(["loaded"], None, num_workers=1, worker_init_fn=lambda _: gc.collect()))
"""


def run(program, variant):
    return subprocess.run([sys.executable, "-c", program, variant], capture_output=True, text=True, check=False)


@pytest.mark.parametrize("variant", ["collector on", "collector off"])
def test_each_process_collects_its_own_garbage(variant):
    assert run(ON_CPU, variant).stdout.splitlines() == [
        "own freed in the child",
        f"child collects: {variant == 'collector on'}",
        "inherited freed in the parent",
        f"parent collects: {variant == 'collector on'}",
    ]


def test_an_unguarded_child_collects_its_parents():
    assert "inherited freed in the child" in run(ON_CPU, "unguarded").stdout


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["guarded", "unguarded"])
def test_a_worker_survives_a_dropped_plan(variant):
    finished = run(ON_GPU, variant)
    assert (finished.stdout == "loaded\n") == (variant == "guarded"), finished.stderr
    assert ("initialization error" in finished.stderr) == (variant == "unguarded")
