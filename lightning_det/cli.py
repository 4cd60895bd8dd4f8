"""The command line: `lightning-det run`, `check`, `replay`, `golden`, `diff`, `show` and `prune`."""

import argparse
import json
import math
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from lightning_det import __version__
from lightning_det.core.job_options import DEFAULT_INTERVAL, interval_of, job_folder
from lightning_det.diagnose.job import DEFAULT_STEPS
from lightning_det.diagnose.outcome import EXIT_CODES, NO_STEP, CannotTellError, Outcome, exit_code_of_golden
from lightning_det.launch.command import run
from lightning_det.ledger.text import plain

if TYPE_CHECKING:
    from lightning_det.diagnose.screen import Screen

_EXITS = "Exit status: 0 same, 1 different, 2 could not tell."
_EXITS_OF_GOLDEN = "Exit status: 0 same, 1 rounding or different, 125 could not tell."
_STORED = "a checkpoint, or a folder or file of a ledger; a path or an fsspec URL"


def _steps(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"give a whole number of 2 or more, not {text!r}: a resume lies between steps")
    return int(text)


def _step(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"give a global_step, which is a whole number from 0 on, not {text!r}")
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number of 1 or more, not {text!r}")
    return int(text)


def _folder(text: str) -> str:
    if not os.path.isdir(text):
        raise argparse.ArgumentTypeError(f"give a folder that exists, not {text!r}")
    return text


def _job_folder(text: str) -> str:
    return _checked(job_folder, text)


def _interval(text: str) -> str:
    _checked(interval_of, text)
    return text


def _checked(check: Callable[[str], Any], text: str) -> Any:
    """argparse would show no ValueError's own text."""
    try:
        return check(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(plain(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("lightning-det", description="Finds why training runs differ.", epilog=_EXITS)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    actions = parser.add_subparsers(dest="action", required=True)

    def add(name: str, text: str, epilog: str = _EXITS, **options: Any) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=text, description=text, epilog=epilog, **options)
        action.add_argument("--json", action="store_true", help="print one JSON object instead of text")
        return action

    text = "Run a script so that it can be killed at any time. Started again, it goes on as the same run."
    running = actions.add_parser(
        "run",
        help=text,
        description=text,
        epilog="The output and the exit status are the command's own.",
        usage="lightning-det run DIR [--every N|15m] -- python train.py ARGS",
    )
    running.add_argument("folder", type=_job_folder, metavar="DIR", help="the job's own folder, for saves and ledger")
    running.add_argument(
        "--every", type=_interval, metavar="N|15m", help=f"steps or time between saves; default: {DEFAULT_INTERVAL}"
    )
    checking = add(
        "check",
        "Run a script's first steps, tell whether it repeats and resumes, and find the cause if not.",
        usage="lightning-det check [-h] [--json] [--steps N] [--no-kernels] [--allow-writes DIR] "
        "-- python train.py ARGS",
    )
    checking.add_argument("--steps", type=_steps, default=DEFAULT_STEPS, metavar="N", help="default: %(default)s")
    checking.add_argument("--no-kernels", action="store_true", help="run as with Deterministic(kernels=False)")
    checking.add_argument("command", nargs=argparse.REMAINDER, help="the command that trains")
    replaying = add(
        "replay",
        "Run a script through one step of a recorded run, prove that it is that step, and describe it.",
        usage="lightning-det replay RUN --step N [--checkpoint PATH] [--pdb] [--save FILE] [--json] "
        "[--ledger-dir DIR] [--trust] [--allow-writes DIR] -- python train.py ARGS",
    )
    replaying.add_argument("run", metavar="RUN", help=_STORED)
    replaying.add_argument(
        "--step", type=_step, required=True, metavar="N", help="global_step or loop.step, as it began"
    )
    replaying.add_argument("--checkpoint", metavar="PATH", help="start here; default: the nearest one, or step 0")
    replaying.add_argument(
        "--pdb", action="store_true", help="stop at the start of training_step, or of a loop's model"
    )
    replaying.add_argument("--save", metavar="FILE", help="write the step's batch, state_dict and gradients")
    judging = add(
        "golden",
        "Tell whether a script still computes what it did, and if not, where first, by how much, and if by rounding.",
        usage="lightning-det golden FILE [--update] [--steps N] [--allow-rounding] [--json] [--allow-writes DIR] "
        "-- python train.py ARGS",
        epilog=_EXITS_OF_GOLDEN,
    )
    judging.add_argument("file", metavar="FILE", help="the record to compare with, which is made to be committed")
    judging.add_argument("--update", action="store_true", help="write FILE, and compare with nothing")
    judging.add_argument("--steps", type=_count, metavar="N", help=f"how many to record; default: {DEFAULT_STEPS}")
    judging.add_argument("--allow-rounding", action="store_true", help="exit with 0 if only the rounding differs")
    for action in (checking, replaying, judging):
        action.add_argument(
            "--allow-writes",
            action="append",
            default=[],
            type=_folder,
            metavar="DIR",
            help="let the script really change this folder; may be repeated",
        )
    diffing = add("diff", "Compare two ledgers, or the runs of two checkpoints.")
    diffing.add_argument("a", metavar="A", help=_STORED)
    diffing.add_argument("b", metavar="B", help="the same kinds of path as A")
    showing = add("show", "Describe a checkpoint or a ledger.")
    showing.add_argument("path", metavar="PATH", help=_STORED)
    for action in (replaying, diffing, showing):
        action.add_argument("--trust", action="store_true", help="load any object in a checkpoint, which can run code")
        action.add_argument(
            "--ledger-dir",
            action="append",
            default=[],
            metavar="DIR",
            help="where a checkpoint's ledger is, if not in a folder above it; may be repeated",
        )
    pruning = add(
        "prune",
        "List the ledger files that no remaining checkpoint needs, and with --yes delete them.",
        epilog="Exit status: 0, or 2 after an error.",
    )
    pruning.add_argument("path", metavar="DIR", help="a folder with a ledger and its checkpoints; a path or a URL")
    pruning.add_argument("--yes", action="store_true", help="delete the files")
    pruning.add_argument(
        "--checkpoints",
        action="append",
        default=[],
        metavar="DIR",
        help="another folder with checkpoints of these runs; may be repeated",
    )
    return parser


def _parse(arguments: list[str]) -> argparse.Namespace:
    """Splits off the command that trains: argparse cannot take a remainder after a positional and options."""
    parser = _parser()
    if arguments[:1] not in (["run"], ["replay"], ["golden"]):
        given = parser.parse_args(arguments)
        if given.action == "check" and given.command[:1] == ["--"]:
            del given.command[0]
        return given
    end = arguments.index("--") if "--" in arguments else len(arguments)
    given, unknown = parser.parse_known_args(arguments[:end], argparse.Namespace(command=arguments[end + 1 :]))
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}. Put -- before the command that trains.")
    if given.action == "run" and not given.command:
        parser.error("there is no command to run. Give one, as in lightning-det run DIR -- python train.py")
    return given


def _run(given: argparse.Namespace, progress: "Screen", screen: "Screen") -> Outcome:
    """Imports only the chosen action's modules, since `check` and `replay` need POSIX and the others do not."""
    if given.action == "diff":
        from lightning_det.diagnose.stored.diff import diff

        return diff(given.a, given.b, given.ledger_dir, trust=given.trust)
    if given.action == "show":
        from lightning_det.diagnose.stored.show import show

        return show(given.path, given.ledger_dir, trust=given.trust)
    if given.action == "prune":
        from lightning_det.diagnose.stored.prune import prune

        return prune(given.path, given.checkpoints, delete=given.yes)
    if os.name != "posix":
        raise CannotTellError(f"{given.action} needs Linux or macOS. On Windows, run it under WSL.")
    if given.action == "check":
        from lightning_det.diagnose.runs.check import check

        return check(
            given.command, given.steps, progress, screen, kernels=not given.no_kernels, allowed=given.allow_writes
        )
    if given.action == "golden":
        from lightning_det.diagnose.golden.command import golden

        return golden(given.file, given.command, given.steps, progress, update=given.update, allowed=given.allow_writes)
    from lightning_det.diagnose.replay.command import replay

    options = {"checkpoint": given.checkpoint, "save": given.save, "trust": given.trust, "allowed": given.allow_writes}
    debugger = screen if given.pdb else None
    return replay(
        given.run, given.step, given.command, progress, debugger=debugger, ledger_dirs=given.ledger_dir, **options
    )


def _for_json(value: Any) -> Any:
    """JSON has no NaN and no infinity. `float` reads these strings, as JavaScript's `Number` does."""
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parse(list(sys.argv[1:] if arguments is None else arguments))
    if given.action == "run":
        return run(given.folder, given.every, given.command)
    from lightning_det.diagnose.golden.text import print_golden  # only now, so that --help is quick
    from lightning_det.diagnose.replay.text import print_replay
    from lightning_det.diagnose.screen import Screen
    from lightning_det.diagnose.wording import print_check, print_diff, print_prune, print_show

    errors = Screen(stderr=True)
    screen = errors if given.json else Screen()
    # The script runs in its own session and does not get these signals. They raise here, so that the cleanup ends it.
    hears_hangup = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN
    hangup = [signal.SIGHUP] if hears_hangup else []
    earlier = {
        number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM, *hangup)
    }
    outcome: Outcome
    try:
        outcome = _run(given, errors, screen)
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
        if given.action == "replay":
            outcome = {"verdict": None, "step": given.step} | NO_STEP | outcome
        if given.action == "golden":
            outcome.setdefault("first", None)
        print(json.dumps(_for_json(outcome), indent=2, default=str))
    elif "error" not in outcome:
        printers = {
            "check": print_check,
            "replay": print_replay,
            "golden": print_golden,
            "diff": print_diff,
            "show": print_show,
            "prune": print_prune,
        }
        printers[given.action](screen, outcome)
    if given.action == "golden":
        return exit_code_of_golden(outcome["verdict"], allows_rounding=given.allow_rounding)
    return EXIT_CODES[outcome["verdict"]]
