"""For how long a step keeps the GPU busy, and in which kernels. The rest of the step it waits for the host."""

from collections import Counter
from typing import Any

import pytorch_lightning as pl
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import zoo
from benchmarks.fitting import ON_GPU, STOCK, WARM_UP_STEPS, fit, repeating
from benchmarks.timing import OURS

STEPS = 2


class KernelTimes(pl.Callback):
    def __init__(self) -> None:
        self.profile = profile(activities=[ProfilerActivity.CUDA])

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if switch := {WARM_UP_STEPS: self.profile.start, trainer.max_steps: self.profile.stop}.get(trainer.global_step):
            torch.cuda.synchronize()
            switch()

    def milliseconds(self) -> Counter[str]:
        times: Counter[str] = Counter()
        for event in self.profile.profiler.kineto_results.events():
            if event.device_type() == torch.autograd.DeviceType.CUDA:
                times[event.name()] += event.duration_ns() / 1e6 / STEPS
        return times


def explain(name: str) -> None:
    """Launches stay slower once the profiler has run, so this comes after all timings."""
    model, batch = zoo.build(name)
    watches = {STOCK: KernelTimes(), OURS: KernelTimes()}
    for contender, watch in watches.items():
        fit(contender, model, repeating(*batch), max_steps=WARM_UP_STEPS + STEPS, callbacks=[watch], **ON_GPU)
    stock, ours = (watch.milliseconds() for watch in watches.values())
    print(f"{name}: the GPU is busy for {stock.total():.1f} ms under {STOCK}, and {ours.total():.1f} ms under {OURS}")
    for sign, differences in {"+": ours - stock, "-": stock - ours}.items():
        for kernel, milliseconds in differences.most_common(4):
            print(f"  {sign}{milliseconds:6.2f} ms  {kernel[:140]}", flush=True)


def measure() -> None:
    for name in zoo.MODELS:
        explain(name)
        torch.cuda.empty_cache()
