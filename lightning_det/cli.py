"""The command line: `lightning-det check`, `diff` and `show`."""

import argparse
import json
import os
import signal
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning_det.diagnose.job import DEFAULT_STEPS
from lightning_det.diagnose.outcome import EXIT_CODES, CannotTellError, Outcome

if TYPE_CHECKING:
    from lightning_det.diagnose.screen import Screen

_EXITS = "Exit status: 0 same, 1 different, 2 could not tell."
_STORED = "a checkpoint, or a folder or file of a ledger; a path or an fsspec URL"


def _steps(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"give a whole number of 2 or more, not {text!r}: a resume lies between steps")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lightning-det", description="Finds why training runs differ.", epilog=_EXITS)
    actions = parser.add_subparsers(dest="action", required=True)

    def add(name: str, text: str, **options: Any) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=text, description=text, epilog=_EXITS, **options)
        action.add_argument("--json", action="store_true", help="print one JSON object instead of text")
        return action

    checking = add(
        "check",
        "Run a script's first steps, tell whether it repeats and resumes, and find the cause if not.",
        usage="lightning-det check [-h] [--json] [--steps N] [--no-kernels] -- python train.py ARGS",
    )
    checking.add_argument("--steps", type=_steps, default=DEFAULT_STEPS, metavar="N", help="default: %(default)s")
    checking.add_argument("--no-kernels", action="store_true", help="run as with Deterministic(kernels=False)")
    checking.add_argument("command", nargs=argparse.REMAINDER, help="the command that trains")
    diffing = add("diff", "Compare two ledgers, or the runs of two checkpoints.")
    diffing.add_argument("a", metavar="A", help=_STORED)
    diffing.add_argument("b", metavar="B", help="likewise")
    showing = add("show", "Describe a checkpoint or a ledger.")
    showing.add_argument("path", metavar="PATH", help=_STORED)
    for action in (diffing, showing):
        action.add_argument(
            "--ledger-dir",
            action="append",
            default=[],
            metavar="DIR",
            help="where a checkpoint's ledger is, if not in a folder above it; may be repeated",
        )
    return parser


def _run(given: argparse.Namespace, progress: "Screen") -> Outcome:
    """Each action imports only its own parts: `check` needs a POSIX system, and the others do not."""
    if given.action == "diff":
        from lightning_det.diagnose.stored.diff import diff

        return diff(given.a, given.b, given.ledger_dir)
    if given.action == "show":
        from lightning_det.diagnose.stored.show import show

        return show(given.path, given.ledger_dir)
    if os.name != "posix":
        raise CannotTellError("check needs Linux or macOS. On Windows, run it under WSL.")
    from lightning_det.diagnose.runs.check import check

    command = given.command[1:] if given.command[:1] == ["--"] else given.command
    return check(command, given.steps, progress, kernels=not given.no_kernels)


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)
    from lightning_det.diagnose.screen import Screen  # only now, so that --help is quick
    from lightning_det.diagnose.wording import print_check, print_diff, print_show

    errors = Screen(stderr=True)
    # The script runs in a session of its own, which these signals do not reach, so they have to unwind `check`.
    hears_hangup = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN
    hangup = [signal.SIGHUP] if hears_hangup else []
    earlier = {
        number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM, *hangup)
    }
    outcome: Outcome
    try:
        outcome = _run(given, errors)
    except CannotTellError as error:
        outcome = {"verdict": "unknown", "error": str(error), "output": error.output}
    except KeyboardInterrupt:
        outcome = {"verdict": "unknown", "error": "interrupted before a verdict.", "output": None}
    except Exception as error:  # Python's own exit status would read as "different"
        errors.verbatim(traceback.format_exc())
        outcome = {"verdict": "unknown", "error": f"a fault in lightning-det itself: {error!r}", "output": None}
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    if outcome.get("output"):
        errors.verbatim(outcome["output"])
    if "error" in outcome:
        errors.line(f"lightning-det: {outcome['error']}", "red")
    if given.json:
        print(json.dumps(outcome, indent=2, default=str))
    elif "error" not in outcome:
        {"check": print_check, "diff": print_diff, "show": print_show}[given.action](Screen(), outcome)
    return EXIT_CODES[outcome["verdict"]]
