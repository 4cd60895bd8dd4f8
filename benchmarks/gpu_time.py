"""For how long work keeps the GPU busy, and in which kernels. The rest of its time it waits for the host.

Launches stay slower once the profiler has run, so this comes after all timings.
"""

from collections import Counter
from typing import Any

import pytorch_lightning as pl
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import architectures, attention, steps, zoo
from benchmarks.fitting import ON_GPU, STOCK, WARM_UP_STEPS, fit, repeating
from benchmarks.kernels import MODES
from benchmarks.kernels_operators import Workload
from benchmarks.models import Job
from benchmarks.timing import OURS, judged, seconds_a_call

STEPS, CALLS = 2, 5


class ProfilesSteps(pl.Callback):
    def __init__(self) -> None:
        self.profile = profile(activities=[ProfilerActivity.CUDA])

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if switch := {WARM_UP_STEPS: self.profile.start, trainer.max_steps: self.profile.stop}.get(trainer.global_step):
            torch.cuda.synchronize()
            switch()


def _milliseconds_by_kernel(recorded: profile, repeats: int) -> Counter[str]:
    times: Counter[str] = Counter()
    for event in recorded.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            times[event.name()] += event.duration_ns() / 1e6 / repeats
    return times


def _report(title: str, stock: Counter[str], ours: Counter[str]) -> None:
    print(f"{title}: the GPU is busy for {stock.total():.3f} ms without {OURS}, and {ours.total():.3f} ms with it")
    for sign, differences in {"+": ours - stock, "-": stock - ours}.items():
        for kernel, milliseconds in differences.most_common(4):
            print(f"  {sign}{milliseconds:7.3f} ms  {kernel[:100]}", flush=True)


def of_step(title: str, job: Job) -> None:
    model, batch = job
    watches = {STOCK: ProfilesSteps(), OURS: ProfilesSteps()}
    options = ON_GPU | {"precision": model.precision}
    for contender, watch in watches.items():
        fit(contender, model, repeating(*batch), max_steps=WARM_UP_STEPS + STEPS, callbacks=[watch], **options)
    _report(title, *(_milliseconds_by_kernel(watch.profile, STEPS) for watch in watches.values()))


def of_workload(workload: Workload, mode: str) -> Counter[str]:
    with MODES[mode]():
        seconds_a_call(workload, CALLS, torch.cuda.synchronize)
        with profile(activities=[ProfilerActivity.CUDA]) as recorded:
            seconds_a_call(workload, CALLS, torch.cuda.synchronize)
    return _milliseconds_by_kernel(recorded, CALLS)


def of_attention() -> None:
    for title, workload in attention.attention():
        _report(title, of_workload(workload, "nondeterministic"), of_workload(workload, OURS))


def of_architectures() -> None:
    for dtype in (torch.bfloat16, torch.float32):
        print(f"Attention in {dtype}: the GPU's busy time without {OURS}, and with it as a multiple of that")
        for name, call in architectures.CALLS.items():
            workload = architectures.workload(call, dtype)
            stock = of_workload(workload, "nondeterministic").total()
            ratio = of_workload(workload, OURS).total() / stock
            print(f"  {name:<26}{stock:8.3f} ms{ratio:7.2f}x  {judged(ratio, 1.5)}", flush=True)


def measure() -> None:
    of_attention()
    for name in zoo.MODELS:
        of_step(name, zoo.build(name))
        torch.cuda.empty_cache()
    for name in steps.COMPILED_JOBS:
        of_step(f"{name}, compiled", steps.compiled_job(name))
