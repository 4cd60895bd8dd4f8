"""The outcome of `golden` as text."""

import math
from typing import Any

from lightning_det.diagnose.outcome import Outcome
from lightning_det.diagnose.phrases import counted, some
from lightning_det.diagnose.screen import Screen
from lightning_det.diagnose.wording import STYLES

# What differs, with and without a name.
_SUBJECTS = {
    "data": ("", "the data"),
    "weights": ("", "the initial weights"),
    "loss": ("", "the loss"),
    "draws": ("", "the random draws"),
    "backward": ("the gradient of", "the gradients"),
    "settings": ("the optimizer's", ""),
    "optimizer": ("the update of", "the update"),
    "buffers": ("the buffer", "the buffers"),
    "length": ("", "the number of steps"),
}
_ROWS = 12
_DECADES_OF_BARS = 9


def _subject(at: dict[str, Any]) -> str:
    if at["phase"] == "forward":
        call = f", call {at['call']}" if at["call"] > 1 else ""
        return (at["module"] or "the model") + (f" ({at['class']}{call})" if at["class"] else "")
    named, whole = _SUBJECTS[at["phase"]]
    return f"{named} {at['name']}" if at["name"] else whole


def spoken(at: dict[str, Any]) -> str:
    return ", ".join(filter(None, [_subject(at), at["place"], f"step {at['step']}"]))


def _size(at: dict[str, Any]) -> str:
    if at["relative"] is None:
        return ""
    twin = f", where moving the weights by rounding makes {at['twin']:.0e}" if at["twin"] else ""
    return f": off by {at['relative']:.0e}{twin}"


def print_golden(screen: Screen, outcome: Outcome) -> None:
    steps = counted(outcome["steps"], "step")
    first = outcome["first"]
    if outcome["updated"]:
        screen.line(f"Recorded {steps} in {outcome['file']}.", STYLES["same"])
    elif not first:
        screen.line(f"Same: {steps}, bit for bit.", STYLES["same"])
    elif outcome["verdict"] == "rounding":
        screen.line(f"Rounding only. First in {spoken(first)}{_size(first)}.", STYLES["unknown"])
    else:
        screen.line(f"Different. First in {spoken(first)}{_size(first)}.", STYLES["different"])
    if outcome["steps"] != outcome["recorded_steps"]:
        screen.field("Length", f"this run has {steps}, and the file {outcome['recorded_steps']}")
    elif outcome["steps"] < outcome["steps_asked"]:
        screen.field("Length", f"the first training ends after {steps}. Nothing after it is run, not even another fit.")
    if first and spoken(outcome["first_bits"]) != spoken(first):
        screen.field("Before that", f"within rounding, from {spoken(outcome['first_bits'])}")
    screen.fields("Environment", outcome["environment"])
    if outcome["unmatched"]:
        names = some([name or "the model" for name in outcome["unmatched"]])
        screen.field("Not compared", f"outputs of {names} that only one side has")
    if layers := outcome["layers"]:
        _print_layers(screen, layers, first)


def _print_layers(screen: Screen, layers: list[dict[str, Any]], first: dict[str, Any]) -> None:
    start = max(layers.index(first) - 2, 0) if first in layers else 0
    shown = layers[start : start + _ROWS]
    rows = ([_subject(at), f"{at['twin']:.0e}", f"{at['relative']:.0e}", _bar(at["relative"])] for at in shown)
    screen.table(["Differs", "Rounding", "Off by", ""], rows)
    if len(layers) > len(shown):
        screen.line(f"--json has {counted(len(layers) - len(shown), 'more row')}.")


def _bar(relative: float) -> str:
    """Two marks for each power of ten."""
    decades = math.log10(min(max(relative, 10**-_DECADES_OF_BARS), 10)) + _DECADES_OF_BARS
    return "#" * round(2 * decades)
