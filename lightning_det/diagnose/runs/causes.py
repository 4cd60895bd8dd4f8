"""Each cause that `check` can name, in words, with its remedy."""

from collections.abc import Sequence
from typing import Any

from lightning_det.diagnose.phrases import some
from lightning_det.diagnose.runs.remedies import remedy_for
from lightning_det.diagnose.trace.origins import Origin
from lightning_det.ledger.finding import Finding

Cause = dict[str, Any]
_Found = tuple[int, Origin]

_SUBJECTS = {
    "batch": "The batch",
    "rng": "A generator",
    "lr": "The learning rate",
    "hyperparameter": "A hyperparameter",
}
_GLOBAL_RNGS = ("python", "numpy", "torch", "cuda")
_SEED_FIRST = (
    "Call seed_everything(42), or seed torch, NumPy and random yourself, at the top of the script, before the data "
    "and the model are built."
)
_SEED_OWN = "Give it a seed where it is made, as in np.random.default_rng(42) or torch.Generator().manual_seed(42)."
_OUTSIDE = "the clock, os.urandom, a generator made without a seed, or code that PyTorch does not see"
_KEEP = (
    "Name such an attribute in the option track=[...]. Or keep it in a buffer, derive it from global_step, or save "
    "and load it: under Lightning, in on_save_checkpoint and on_load_checkpoint of the module, or in state_dict and "
    "load_state_dict of a callback or a data module."
)


def _cause(type_: str, summary: str, remedy: str, names: Sequence[str] = (), found: _Found | None = None) -> Cause:
    place = found and (found[1].place["file"] or found[1].sort == "operator") and found[1].place | {"rank": found[0]}
    told = {"type": type_, "summary": summary, "names": list(names), "place": place or None, "remedy": remedy}
    return told | {"confirmed": True, "suspects": []}


def suspected(cause: Cause, *, unless: bool = False) -> Cause:
    """Marks the cause as unconfirmed. `unless` is true if a run has confirmed it."""
    summary = f"{cause['summary']} This is a suspect: no run has confirmed it."
    return cause if unless else cause | {"confirmed": False, "summary": summary}


def _beside(cause: Cause, suspects: Sequence[str]) -> Cause:
    """Adds the names of other values that differ, and that may or may not explain the cause."""
    summary = f"{cause['summary']} Suspects, which no run has confirmed: {some(suspects)}."
    return cause | {"suspects": list(suspects), "summary": summary} if suspects else cause


def _what_differs(finding: Finding, initial: Sequence[str]) -> tuple[str, Sequence[str]]:
    if initial:
        return f"The initial weights differ ({some(initial)})", initial
    kind = finding.kind
    subject = _SUBJECTS.get(kind)
    names = finding.differing[kind]
    return (f"{subject} differs ({some(names)})", names) if subject else ("A computation differs", ())


def no_seed(seeds: list[list[int]], initial: Sequence[str], finding: Finding) -> Cause:
    what, names = _what_differs(finding, initial)
    one, other = next(pair for pair in zip(*seeds, strict=True) if pair[0] != pair[1])
    # A generator that nobody seeded starts from 64 random bits.
    why = "the script sets no seed" if max(one, other) >= 2**32 else f"the seed varies: it was {one}, then {other}"
    return _cause("seed", f"{what}, and {why}.", _SEED_FIRST, names)


def initial_state(names: Sequence[str], rngs: Sequence[str]) -> Cause:
    summary = f"The initial weights differ ({some(names)}), although there is a seed. "
    summary += "Most likely they are drawn before the seed is set, or from a generator that it does not reach"
    summary += f". These start from another state in each run: {some(rngs)}." if rngs else "."
    remedy = f"{_SEED_FIRST} Give any generator of your own a seed too."
    return suspected(_cause("initial_state", summary, remedy, names))


def hash_seed(finding: Finding, initial: Sequence[str], found: _Found | None) -> Cause:
    what, names = _what_differs(finding, initial)
    summary = f"{what}, but not with PYTHONHASHSEED fixed: the script depends on the order of a set, or on hash()."
    remedy = "Iterate over sorted(the_set), use zlib.crc32 in place of hash, or export PYTHONHASHSEED=0."
    return _cause("hash_seed", summary, remedy, names, found)


def data_rng(names: Sequence[str], finding: Finding) -> Cause:
    summary = f"{_what_differs(finding, ())[0]}, and the data has an unseeded private generator: {some(names)}."
    return _cause("generator", summary, _SEED_OWN, names)


def rng(finding: Finding, found: _Found | None, differing_at_start: Sequence[str]) -> Cause:
    names = finding.differing.get("rng", ())
    if not names:
        summary = "A random operator draws from a generator that is in another state: it is made without a seed."
        return _cause("generator", summary, _SEED_OWN, (), found)
    if not (unseeded := [name for name in names if name in differing_at_start]):
        summary = f"The generator {some(names)} starts out equal, and is then reseeded or drawn from in another way."
        remedy = "Do not reseed it from the clock or in on_train_start, and draw from it alike in every run."
        return _cause("generator", summary, remedy, names, found)
    if private := [name for name in unseeded if name not in _GLOBAL_RNGS]:
        summary = f"The step draws from an unseeded private generator: {some(private)}."
        return _cause("generator", summary, _SEED_OWN, private, found)
    summary = f"The step draws from the global generator of {some(unseeded)}, which has no seed or is used unequally."
    return _cause("generator", summary, _SEED_FIRST, unseeded, found)


def batch(
    finding: Finding, found: _Found | None, attributes: Sequence[str], rngs: Sequence[str], *, is_resume: bool
) -> Cause:
    names = finding.differing.get("batch", ())
    summary = f"The batch differs ({some(names)}). "
    if is_resume:
        summary = f"{summary}The data depends on state that the checkpoint lacks."
        remedy = _KEEP
    else:
        summary += "Look for a generator made without a seed, the clock, or the order of a folder's files."
        remedy = "Set the seed before the data is built, draw from the global generators, and sort file lists."
    others = [name for name in attributes if _as_in_ledger(name) not in rngs]  # a generator is an attribute too
    return _beside(_cause("batch", summary, remedy, names, found), [*others, *rngs])


def _as_in_ledger(attribute: str) -> str:
    return attribute.replace("train_dataloader.", "train[0].", 1).replace("train_dataloader[", "train[", 1)


def learning_rate(finding: Finding, attributes: Sequence[str]) -> Cause:
    what, names = _what_differs(finding, ())
    remedy = "Let the schedule depend on the step, the epoch and logged metrics alone."
    return _beside(_cause("lr", f"{what}, with equal steps before it.", remedy, names), attributes)


def operator(found: _Found, environment: dict[str, Any]) -> Cause:
    place = found[1].place
    summary = f"The operator {place['operator']} gives other outputs for equal inputs."
    return _cause("operator", summary, remedy_for(place, environment), [place["operator"]], found)


def operator_in_resume(cause: Cause) -> Cause:
    summary = f"{cause['summary']} Whole runs agree here, so it may instead read state that the checkpoint lacks."
    return suspected(cause | {"summary": summary})


def uninitialized(found: _Found) -> Cause:
    summary = "Uninitialized memory is read: the result depends on what lay in this new tensor."
    return _cause("uninitialized", summary, "Allocate it with torch.zeros, or write all of it first.", (), found)


def outside_value(finding: Finding, found: _Found, attributes: Sequence[str]) -> Cause:
    origin = found[1]
    values = f" ({origin.values[0]}, then {origin.values[1]})" if origin.values else ""
    if origin.sort == "other rank":
        summary = "A collective operation gives another result, although no rank's own results differed before it."
    elif origin.sort == "older":
        summary = "A tensor that was made before this step, or outside PyTorch, differs when it is first used."
    else:
        summary = f"A value from outside PyTorch differs as it enters{values}."
    if fields := finding.differing.get("batch"):
        summary += f" The batch differs too ({some(fields)})."
    remedy = f"Look for {_OUTSIDE}. Draw random values from a seeded generator."
    return _beside(_cause("outside_value", summary, remedy, attributes, found), attributes)


def other_path(found: _Found) -> Cause:
    summary = "The runs take different paths through the code: only one does this, or they do it in another order."
    return _cause("path", summary, f"Look at the condition or loop around it for {_OUTSIDE}.", (), found)


def lost_attributes(names: Sequence[str]) -> Cause:
    summary = f"The checkpoint lacks {some(names)}. With that given back by hand, the step matches."
    return _cause("attribute", summary, _KEEP, names)


def lost_state(found: _Found, suspects: Sequence[str]) -> Cause:
    summary = "Whole runs agree here and a resumed one does not, so this uses state that the checkpoint lacks."
    return _beside(_cause("state", summary, _KEEP, suspects, found), suspects)


def not_restored(broken: dict[str, Any]) -> Cause:
    if broken["kind"] == "batch":
        summary = f"The resumed run's {some(broken['names'])} gives other data than the run that saved."
        remedy = "Look for code that changes the data's files, or that draws the data without a seed."
        return suspected(_cause("restore", summary, remedy, broken["names"]))
    summary = f"The checkpoint does not give back the {broken['kind']} state of {some(broken['names']) or 'the run'}."
    remedy = "Look for a hook that drops it from the checkpoint, or that sets it again after the load."
    return _cause("restore", summary, remedy, broken["names"])


def environment(changes: Sequence[str]) -> Cause:
    summary = f"The environment differs: {'; '.join(changes)}."
    return suspected(_cause("environment", summary, "Give these settings fixed values."))


def length(one: int, other: int) -> Cause:
    summary = f"One run ended after {one} batches, and the other after {other}."
    return _cause("length", summary, "Look for a stop that depends on the clock, or on state that is not saved.")


def position() -> Cause:
    summary = "The runs stand at other places in the loop: an epoch ends, or a step is counted, in only one."
    return _cause("position", summary, "Look for a loader's length or an accumulation that varies, or is not saved.")


def as_above() -> Cause:
    summary = "The script does not repeat, which can explain this too."
    return suspected(_cause("as_above", summary, "Fix that, and check again."))


def not_found(suspects: Sequence[str]) -> Cause:
    summary = "The difference did not come again while operators were traced."
    remedy = "It is rare, a race, or within compiled code, which a trace runs eagerly. Check without torch.compile."
    return _beside(_cause("unknown", summary, remedy, suspects), suspects) | {"confirmed": False}


def search_failed(reason: str) -> Cause:
    summary = f"The search for the cause ended early: {reason}"
    return _cause("unknown", summary, "Start from the first tensor that differs.") | {"confirmed": False}
