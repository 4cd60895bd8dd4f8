"""A step of each model in the zoo, inside a real Trainer, and the chart of them all."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import chart, zoo
from benchmarks.fitting import BARE, FLAG, STOCK
from benchmarks.models import Job
from benchmarks.timing import OURS, Ratio, judged, mean_ratio, ratio_of
from benchmarks.turns import Trainee, Turn, trainees

CHART = Path(__file__).parent.parent / "docs" / "performance.svg"
SECONDS_A_TURN = 0.04
# Rounds go on until the interval reaches no further than this from the ratio, or the time is up.
PRECISION = 0.01
FEWEST_ROUNDS = 8
MOST_SECONDS = 60
# PyTorch's flag is only a point of comparison, and can be very slow.
ROUNDS_OF_THE_FLAG = 4


class Cost(NamedTuple):
    stock_seconds: float
    rounds: int
    # The others are multiples of the stock Trainer's figure. The flag's is None where it raises.
    time: Ratio
    memory: float
    flag: Ratio | None


def compare(build: Callable[[], Job], stock: Trainee, ours: Trainee, flag: Trainee | None = None) -> Cost:
    fitting = [stock, ours, flag] if flag else [stock, ours]
    for trainee in fitting:
        trainee.begin(build)
    stock.answer()
    ours.answer()
    if flag and _is_refused(flag):
        fitting.remove(flag)
    steps = math.ceil(SECONDS_A_TURN / stock.take_turn(1).seconds_a_step)

    with_flag = None
    if flag in fitting:
        with_flag = _ratio([_round(stock, flag, steps, number) for number in range(ROUNDS_OF_THE_FLAG)])
    deadline = time.monotonic() + MOST_SECONDS
    rounds = [_round(stock, ours, steps, number) for number in range(FEWEST_ROUNDS)]
    while _ratio(rounds).margin > PRECISION and time.monotonic() < deadline:
        rounds.append(_round(stock, ours, steps, len(rounds)))

    for trainee in fitting:
        trainee.end()
    for trainee in fitting:
        trainee.answer()
    seconds = statistics.median(turn.seconds_a_step for turn, _ in rounds)
    last_of_stock, last_of_ours = rounds[-1]
    return Cost(seconds, len(rounds), _ratio(rounds), last_of_ours.peak_memory / last_of_stock.peak_memory, with_flag)


def _is_refused(flag: Trainee) -> bool:
    try:
        flag.answer()
    except RuntimeError as error:
        if "does not have a deterministic" not in str(error):
            raise
        return True
    return False


def _round(stock: Trainee, other: Trainee, steps: int, number: int) -> tuple[Turn, Turn]:
    """Every other round goes in reverse."""
    turns = {trainee: trainee.take_turn(steps) for trainee in ([stock, other] if number % 2 else [other, stock])}
    return turns[stock], turns[other]


def _ratio(rounds: Sequence[tuple[Turn, Turn]]) -> Ratio:
    return ratio_of([other.seconds_a_step for _, other in rounds], [stock.seconds_a_step for stock, _ in rounds])


def print_cost(name: str, cost: Cost) -> None:
    step = f"{cost.stock_seconds * 1e3:6.1f} ms, {cost.rounds:3} rounds"
    flag = f"{cost.flag} with the flag" if cost.flag else ""
    print(f"  {name:<26}{step}  {cost.time}  memory {cost.memory:.3f}x  {flag}", flush=True)


def summarize(costs: dict[str, Cost]) -> None:
    for title, names, most_mean, most in [("Large", zoo.LARGE, 1.02, 1.15), ("Everyday", zoo.EVERYDAY, 1.05, 1.20)]:
        ratios = [costs[name].time for name in names]
        mean = mean_ratio(ratios)
        worst = max(ratio.value for ratio in ratios)
        print(f"  {title} models: geometric mean {mean}, {judged(mean.value, most_mean)}")
        print(f"  {title} models: worst {worst:.3f}x, {judged(worst, most)}")
    memory = max(cost.memory for cost in costs.values())
    print(f"  Memory: {memory:.3f}x, {judged(memory, 1.05)}")


def measure() -> None:
    print(f"A step under {STOCK}, and under {OURS} as a multiple of that")
    costs = {}
    with trainees(STOCK, OURS, FLAG) as contenders:
        for name in zoo.MODELS:
            costs[name] = compare(partial(zoo.build, name), *contenders)
            print_cost(name, costs[name])
    summarize(costs)
    ours = {name: cost.time for name, cost in costs.items()}
    flag = {name: cost.flag for name, cost in costs.items()}
    CHART.write_text(chart.draw(ours, flag, f"{torch.cuda.get_device_name()}, torch {torch.__version__}"))
    print(f"  Drew {CHART}")


def floor() -> None:
    print(f"A step under {STOCK}, and with {BARE} as a multiple of that")
    ratios = []
    with trainees(STOCK, BARE) as contenders:
        for name in zoo.EVERYDAY:
            cost = compare(partial(zoo.build, name), *contenders)
            print_cost(name, cost)
            ratios.append(cost.time)
    print(f"  Geometric mean {mean_ratio(ratios)}")


def control() -> None:
    """What differs between two processes is in no interval, so this shows how much that is."""
    print(f"A step under {STOCK} against itself, which should give 1")
    with trainees(STOCK, STOCK) as contenders:
        for name in ("MLP, float32", "GIN, float32", "Llama"):
            print_cost(name, compare(partial(zoo.build, name), *contenders))
