"""The chart of what determinism costs each model, as SVG."""

import math
from collections.abc import Mapping
from html import escape

from benchmarks.timing import Ratio, mean_ratio

WIDTH, TOP, ROW = 780, 96, 22
LEFT, RIGHT = 190, 600
OURS, FLAG, GREY = "#1f6feb", "#c2571a", "#59636e"
# The axis is logarithmic. A ratio beyond it is drawn at its end.
TICKS = (0.7, 1, 1.15, 1.5, 2, 3)


def draw(ours: Mapping[str, Ratio], flag: Mapping[str, Ratio | None], machine: str) -> str:
    """Each model's ratio to the stock Trainer, with the package and with PyTorch's flag, which is None if it raises."""
    bottom = TOP + ROW * len(ours)
    mean = mean_ratio(list(ours.values())).value
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        _text(16, 26, "Time of a training step, as a multiple of a nondeterministic one", size=16),
        _text(16, 46, machine, GREY),
        _text(16, 72, f"● Deterministic(), with its 95% interval; geometric mean {mean:.2f}", OURS),
        _text(500, 72, "○ Trainer(deterministic=True)", FLAG),
    ]
    for tick in TICKS:
        parts.append(_line(_x(tick), TOP - 12, _x(tick), bottom - 8, GREY if tick == 1 else "#d8dee4"))
        parts.append(_text(_x(tick), bottom + 8, f"{tick:g}", GREY, "middle"))
    for row, name in enumerate(sorted(ours, key=ours.__getitem__)):
        y, other = TOP + ROW * row, flag[name]
        ratio = ours[name]
        parts += [_text(LEFT - 12, y + 4, name, anchor="end"), _line(_x(ratio.low), y, _x(ratio.high), y, OURS)]
        if other:
            ring = f'r="5" fill="none" stroke="{FLAG}" stroke-width="2"'
            parts.append(f'<circle cx="{_x(other.value):.1f}" cy="{y}" {ring}/>')
        parts.append(f'<circle cx="{_x(ratio.value):.1f}" cy="{y}" r="3" fill="{OURS}"/>')
        parts.append(_text(RIGHT + 100, y + 4, f"{ratio.value:.2f} ± {ratio.high - ratio.value:.2f}", OURS, "end"))
        parts.append(_text(RIGHT + 160, y + 4, f"{other.value:.2f}" if other else "raises", FLAG, "end"))
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 24}" font-family="sans-serif">'
    return "\n".join([opening, *parts, "</svg>\n"])


def _x(ratio: float) -> float:
    share = math.log(ratio / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return LEFT + (RIGHT - LEFT) * min(max(share, 0), 1)


def _line(x1: float, y1: float, x2: float, y2: float, colour: str) -> str:
    return f'<path d="M{x1:.1f} {y1}L{x2:.1f} {y2}" stroke="{colour}"/>'


def _text(x: float, y: float, text: str, colour: str = "black", anchor: str = "start", size: int = 13) -> str:
    return f'<text x="{x:.1f}" y="{y}" fill="{colour}" text-anchor="{anchor}" font-size="{size}">{escape(text)}</text>'
