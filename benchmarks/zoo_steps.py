"""A step of each model in the zoo, inside a real Trainer, and the chart of them all."""

import gc
import statistics
from pathlib import Path

import torch

from benchmarks import chart, zoo
from benchmarks.fitting import FLAG, ON_GPU, STOCK, repeating, seconds_a_step
from benchmarks.timing import OURS, judged

CHART = Path(__file__).parent.parent / "docs" / "performance.svg"
TURNS = (STOCK, OURS, FLAG, OURS, STOCK, STOCK, OURS)
STEPS = 8


def compare(name: str) -> tuple[dict[str, float], dict[str, int]]:
    """Each contender's seconds a step and peak of memory. A busy host only adds time, so the quickest turn counts."""
    model, batch = zoo.build(name)
    seconds: dict[str, float] = {}
    peaks = {}
    for contender in TURNS:
        model.zero_grad()
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        try:
            taken = seconds_a_step(contender, model, repeating(*batch), STEPS, **ON_GPU)
        except RuntimeError as error:
            if contender != FLAG or "does not have a deterministic" not in str(error):
                raise
            continue
        seconds[contender] = min(taken, seconds.get(contender, taken))
        peaks[contender] = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return seconds, peaks


def measure() -> None:
    print(f"{'Step':<24}{STOCK:>12}{OURS:>16}{'its memory':>12}{FLAG:>30}")
    ours, flag, memory = {}, {}, []
    for name in zoo.MODELS:
        seconds, peaks = compare(name)
        ours[name], flag[name] = seconds[OURS] / seconds[STOCK], seconds.get(FLAG, 0) / seconds[STOCK] or None
        memory.append(peaks[OURS] / peaks[STOCK])
        with_flag = f"{flag[name]:.3f}x" if flag[name] else "raises"
        print(
            f"  {name:<22}{seconds[STOCK] * 1e3:9.1f} ms{ours[name]:15.3f}x{memory[-1]:11.3f}x{with_flag:>30}",
            flush=True,
        )
        torch.cuda.empty_cache()
    mean, worst = statistics.geometric_mean(ours.values()), max(ours.values())
    for title, value, most in [("geometric mean", mean, 1.03), ("worst", worst, 1.15), ("memory", max(memory), 1.05)]:
        print(f"  {title}: {value:.3f}x, {judged(value, most)}")
    CHART.write_text(chart.draw(ours, flag, f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bf16"))
    print(f"  Drew {CHART}")
