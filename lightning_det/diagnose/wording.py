"""Each command's outcome as text."""

import os
from typing import Any

from lightning_det.diagnose.outcome import Outcome
from lightning_det.diagnose.phrases import counted, kinds_named, some
from lightning_det.diagnose.screen import Screen
from lightning_det.ledger.record import KINDS

STYLES = {"same": "bold green", "different": "bold red", "unknown": "bold yellow"}
_ANSWERS = {"same": "yes", "different": "no", "unknown": "cannot tell"}
_BRANCH_MARKS = {"diverged": "diverged", "chosen": "this one"}
_MAP_ROWS = 24
_SIZE_ROWS = 10
_CALLERS = 3


def print_verdict(screen: Screen, question: str, answer: dict[str, Any], ranks: int) -> None:
    screen.line(f"{question.title()}: {_ANSWERS[answer['verdict']]}", STYLES[answer["verdict"]])
    if answer["verdict"] == "same":
        where = f" on all {ranks} ranks" if ranks > 1 else ""
        screen.field("Same", f"{_steps(answer)}, bit for bit{where}")
    if answer["harmless"]:
        screen.field("Except", f"{kinds_named(answer['harmless'])}, with no effect on the training in these steps")
    if answer["reason"]:
        screen.field("Reason", answer["reason"])
    if answer["difference"]:
        print_difference(screen, answer["difference"], "First at")


def print_cause(screen: Screen, question: str, cause: dict[str, Any]) -> None:
    screen.line(f"Why it does not {question.removesuffix('s')}:", "bold")
    label = "Cause" if cause["confirmed"] else "Not found" if cause["type"] == "unknown" else "Suspect"
    screen.field(label, cause["summary"], "bold")
    if cause["place"]:
        print_place(screen, cause["place"])
    screen.field("Remedy", cause["remedy"])


def print_check(screen: Screen, outcome: Outcome) -> None:
    """The verdicts and their causes were printed as they came."""
    print_notes(screen, outcome["notes"])


def print_place(screen: Screen, place: dict[str, Any]) -> None:
    doing = [place["operator"], place["phase"], place["node"] and f"in {place['node']}", f"rank {place['rank']}"]
    screen.field("Operator", ", ".join(filter(None, doing)))
    for label, key in (("Module", "module"), ("Function", "function")):
        screen.fields(label, filter(None, [place[key]]))
    screen.fields("Line", [_line(place)] if place["file"] else [])
    screen.fields("Inside", map(_line, place["inside"]))
    screen.fields("Called from", map(_line, place["callers"][:_CALLERS]))


def shortened(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def _line(line: dict[str, Any]) -> str:
    return f"{shortened(line['file'])}:{line['line']}  {line['source']}"


def print_diff(screen: Screen, outcome: Outcome) -> None:
    verdict = outcome["verdict"]
    headline = {
        "same": f"Same: {counted(outcome['steps'], 'step')} that both runs recorded, bit for bit.",
        "different": "Different.",
        "unknown": "Cannot tell.",
    }
    screen.line(headline[verdict], STYLES[verdict])
    for label in "ab":
        side = outcome[label]
        screen.field(label.upper(), side["path"] + (f" (branch {side['branch']})" if side["branch"] else ""))
    screen.fields("Problem", outcome["problems"])
    if difference := outcome["difference"]:
        print_difference(screen, difference, "First at")
        if not (training := outcome["training_difference"]):
            screen.field("Training", "the losses, gradients and state are the same in all compared steps")
        elif training != difference:
            print_difference(screen, training, "Training at")
    if length := outcome["length"]:
        screen.field("Length", f"A has {counted(length['a'], 'step')}, and B {length['b']}")
        if not difference:
            screen.field("Same", f"{counted(outcome['steps'], 'step')} that both runs recorded, bit for bit")
    if changed := outcome["environment"]:
        rows = ([name, *("-" if value is None else value for value in pair)] for name, pair in changed.items())
        screen.table(["Environment", "A", "B"], rows)
    else:
        screen.field("Environment", "no difference")
    if outcome["sizes"]:
        _print_sizes(screen, outcome["sizes"])
    if difference and outcome["map"]:
        _print_map(screen, outcome["map"])
    print_notes(screen, outcome["notes"])


def print_difference(screen: Screen, at: dict[str, Any], label: str) -> None:
    moment = f"step {at['step']} (epoch {at['epoch']}, batch {at['batch_idx']})"
    if at["validation"]:
        moment = f"the validation at {moment}"
    elif at["end"]:
        moment = f"the end of training at {moment}"
    noun = "ranks" if len(at["ranks"]) > 1 else "rank"
    screen.field(label, f"{moment} on {noun} {some(list(map(str, at['ranks'])))}")
    later = [kind for kind in at["kinds"] if kind != at["kind"]]
    screen.field("Differs", kinds_named({at["kind"]: at["names"]}) + (f"; also {', '.join(later)}" if later else ""))


def _print_sizes(screen: Screen, sizes: list[dict[str, Any]]) -> None:
    rows = ([size["name"], f"{size['relative']:.1e}", f"{size['largest']:.1e}"] for size in sizes[:_SIZE_ROWS])
    screen.table(["In the checkpoints", "Relative", "Largest"], rows)
    if len(sizes) > _SIZE_ROWS:
        screen.line(f"--json has {counted(len(sizes) - _SIZE_ROWS, 'more row')}.")


def _print_map(screen: Screen, spans: list[dict[str, Any]]) -> None:
    kinds = [kind for kind in KINDS if any(kind in span["same"] + span["different"] for span in spans)]
    # The rows that matter begin just before the first difference.
    first = max(next((at for at, span in enumerate(spans) if span["different"]), 0) - 2, 0)
    shown = spans[first : first + _MAP_ROWS]
    rows = (
        [_range(span), *("X" if kind in span["different"] else "=" if kind in span["same"] else "" for kind in kinds)]
        for span in shown
    )
    screen.table(["Steps", *kinds], rows)
    hidden = len(spans) - len(shown)
    screen.line("X differs, = is the same." + (f" --json has {counted(hidden, 'more row')}." if hidden else ""))


def print_show(screen: Screen, outcome: Outcome) -> None:
    if outcome["type"] == "ledger":
        for run in outcome["runs"]:
            screen.line(f"Ledger {run['folder']}", "bold")
            _print_settings(screen, run)
            _print_branches(screen, run)
        return
    at = outcome["position"]
    weights = outcome["weights"]
    verifiable = outcome["verifiable"]
    screen.line(f"Checkpoint {outcome['path']}", "bold")
    screen.field(
        "Position", f"step {at['step']}, epoch {at['epoch']}, {at['batches_in_epoch']} batches in ({at['phase']})"
    )
    screen.fields("Branch", filter(None, [outcome["branch"]]))
    screen.fields("Not exact", filter(None, [outcome["inexact"]]))
    screen.field("Weights", weights["reason"], STYLES[weights["verdict"]])
    screen.field("To verify", verifiable["problem"] or _steps(verifiable))
    _print_settings(screen, outcome)
    if run := outcome["ledger"]:
        screen.field("Ledger", run["folder"])
        _print_branches(screen, run)


def _print_settings(screen: Screen, run: dict[str, Any]) -> None:
    screen.field("Seed", "not recorded" if run["seed"] is None else run["seed"])
    screen.field("Ranks", run["ranks"])
    screen.field("Generators", ", ".join(run["generators"]))
    if saved := run.get("values", {}).get("saved"):
        screen.field("Holds", ", ".join(f"{name} ({contents})" for name, contents in saved.items()))
    if lacking := run.get("values", {}).get("lacking"):
        screen.field("Lacks", ", ".join(lacking))
    screen.fields(
        "Environment", (f"{name}: {value}" for name, value in run["environment"].items() if value is not None)
    )


def _print_branches(screen: Screen, run: dict[str, Any]) -> None:
    screen.fields("Problem", run["problems"])
    numbers = {branch["name"]: number for number, branch in enumerate(run["branches"], 1)}
    rows = (
        [
            f"{numbers[branch['name']]} {branch['branch'] or ''}".rstrip(),
            f"{numbers[branch['parent']]} at batch {branch['from_batch']}" if branch["parent"] else "",
            _verdict(branch["resume"]),
            _steps(branch),
            ", ".join(text for key, text in _BRANCH_MARKS.items() if branch[key]),
            branch["name"],
        ]
        for branch in run["branches"]
    )
    screen.table(["Branch", "Continues", "Resume", "Recorded", "", "Folder"], rows)


def _verdict(verdict: dict[str, Any] | None) -> str:
    if not verdict:
        return ""
    steps = f", {counted(verdict['verified_steps'], 'step')}" if verdict["verified_steps"] else ""
    return verdict["status"] + steps + ("" if verdict["is_final"] else " so far")


def _range(span: dict[str, Any]) -> str:
    first = span["first_step"]
    last = span["last_step"]
    return str(first) if first == last else f"{first}-{last}"


def _steps(span: dict[str, Any]) -> str:
    """A ledger's steps are training batches, of which several share one `global_step` under accumulation."""
    count = span["steps"]
    return f"{counted(count, 'step')} (global_step {_range(span)})" if count else "no steps"


def print_prune(screen: Screen, outcome: Outcome) -> None:
    for run in outcome["runs"]:
        screen.line(f"Ledger {run['folder']}", "bold")
        screen.fields("Kept for", run["checkpoints"] or ["all is kept, as no checkpoint was found. See --checkpoints"])
        screen.fields("Deleted" if outcome["deleted"] else "To delete", run["files"])
    count = sum(len(run["files"]) for run in outcome["runs"])
    total = f"{counted(count, 'file')} ({sum(run['bytes'] for run in outcome['runs']) / 2**20:.1f} MiB)"
    if not count:
        screen.line("Nothing to delete.")
    elif outcome["deleted"]:
        screen.line(f"Deleted {total}.")
    else:
        screen.line(f"Nothing was deleted. If the list has all checkpoints that you keep, --yes deletes {total}.")


def print_notes(screen: Screen, notes: list[str]) -> None:
    if notes:
        screen.line("")
    for note in notes:
        screen.line(note)
