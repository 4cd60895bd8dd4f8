"""The message of a difference: where it is, what was still the same, the likely causes and the way out."""

from lightning_det.core.entry import named
from lightning_det.core.phrases import Phrases
from lightning_det.ledger.finding import Finding, described
from lightning_det.ledger.record import END, KINDS
from lightning_det.ledger.report import DivergenceError
from lightning_det.ledger.text import plain

_SPOKEN = {
    "batch": "the batch",
    "rng": "the generators",
    "lr": "the learning rates",
    "hyperparameter": "the hyperparameters",
    "loss": "the loss",
    "grad": "the gradients",
    "param": "the parameters",
    "buffer": "the buffers",
    "optimizer": "the optimizer state",
    "tracked": "the tracked attributes",
    "validation": "the validation's length",
}
_OPENINGS = {
    "replay": "the resumed run differs from the recorded one at",
    "restore": "the restored state differs from the one that was saved at",
    "replica": "the replicas have drifted apart at",
}
_OR_LOST_STATE = "or it depends on state that the checkpoint lacks."
_OTHER_SUSPECTS = "state that the checkpoint lacks, and a hardware fault in the recorded run or in this one."
_CAUSES = {
    "position": f"The loop took another way: an epoch's length or the accumulation was changed, {_OR_LOST_STATE}",
    "hyperparameter": f"An optimizer's setting was changed, {_OR_LOST_STATE}",
    "tracked": f"The steps were equal, but this tracked value is not. Its update varies, {_OR_LOST_STATE}",
    "validation": f"The validations' schedule or length was changed, {_OR_LOST_STATE}",
    "batch": "The data differs: it was changed, or it draws on a source of randomness that has no seed.",
    "rng": "Something drew from or reseeded a generator in only one of the runs.",
    "lr": f"The schedule differs: it was changed, {_OR_LOST_STATE}",
    "loss": f"Equal inputs gave another loss. The suspects are a forward operator that varies, {_OTHER_SUSPECTS}",
    "grad": f"Equal inputs gave other gradients. The suspects are a backward operator that varies, {_OTHER_SUSPECTS}",
    "param": "Equal gradients gave other parameters. The suspects are an update that varies, {users_code}, "
    + _OTHER_SUSPECTS,
    "buffer": "Equal inputs gave other buffers, so their update varies or the checkpoint lacks some state.",
    "optimizer": "Equal gradients gave another optimizer state, so its update varies or something changed it.",
    "metric": "Equal weights gave other metrics, so validation varies or its data was changed.",
    "callback": "A callback's model differs: its settings were changed, or its state_dict lacks some state.",
}


def error_for(finding: Finding, phrases: Phrases, environment_changes: list[str], *, stops: bool) -> DivergenceError:
    when = finding.when
    moment = f"the end of training, after {when.step} steps," if when.moment == END else when.spoken
    noun = "ranks" if len(finding.ranks) > 1 else "rank"
    lines = [f"{_OPENINGS[finding.check]} {moment} on {noun} {_listed(list(map(str, finding.ranks)))}."]
    if same := _what_was_the_same(finding):
        lines.append(f"  Same:     {same}")
    lines.append(f"  Differs:  {described(finding.differing)}")
    if finding.detail:
        lines.append(f"  {plain(finding.detail)}")
    if environment_changes:
        lines.append(f"  The environment has changed: {plain('; '.join(environment_changes))}.")
        lines.append("Equal bits are promised only in an equal environment.")
    elif finding.check == "replica":
        lines.append(
            "Replicas start equal and get equal gradients, so this is a rank-local update or a hardware fault."
        )
    else:
        lines.append("  The environment is the one that was recorded.")
        lines.append(_cause_of_restore(finding, phrases) if finding.check == "restore" else _cause(finding, phrases))
    lines += finding.advice
    if outcome := _outcome(finding, phrases, stops):
        lines.append(outcome)
    return DivergenceError(
        "\n".join(lines),
        step=when.step,
        epoch=when.epoch,
        batch_idx=when.batch_idx,
        rank=finding.ranks[0],
        check=finding.check,
        kind=finding.kind,
        names=list(finding.differing[finding.kind]),
    )


def _what_was_the_same(finding: Finding) -> str:
    clauses = []
    if finding.matched_steps:
        first, last = finding.matched_steps
        clauses.append(f"step {first}" if first == last else f"steps {first}-{last}")
    earlier_kinds = KINDS[: KINDS.index(finding.kind)] if finding.kind in KINDS else ()
    if same := [_SPOKEN[kind] for kind in earlier_kinds if kind in finding.compared]:
        clauses.append(f"in this step {_listed(same)}")
    return "; ".join(clauses)


def _cause(finding: Finding, phrases: Phrases) -> str:
    kind = finding.kind
    if finding.when.moment == END and finding.changes_training:
        return (
            f"{phrases.users_code.capitalize()} changed this after the last step: it varies, or it reads state that "
            "the checkpoint lacks."
        )
    sentences = [_CAUSES[kind].format(users_code=phrases.users_code)]
    if kind == "batch":
        sentences.append(phrases.on_data)
    if kind in ("lr", "hyperparameter"):
        sentences.append(phrases.on_loading)
    if phrases.has_commands:
        purpose = "To tell them apart" if kind in ("loss", "grad", "param") else "To find it"
        sentences.append(f"{purpose}:\n  lightning-det check -- python train.py")
    return " ".join(filter(None, sentences))


def _cause_of_restore(finding: Finding, phrases: Phrases) -> str:
    if finding.altered:
        return (
            f"The {named(finding.checkpoint)} was altered while or after it was saved: its {plain(finding.altered[0])} "
            "does not match its fingerprint."
        )
    if finding.kind == "batch":
        saved = plain(finding.checkpoint) or "the checkpoint"
        return f"The data is not what it was when {saved} was saved, or comes in another order."
    sentences = [
        f"The run did not get this state back from the checkpoint, or {phrases.users_code} changed it on loading.",
        phrases.on_loading,
    ]
    if phrases.has_commands:
        sentences.append(f"To examine the stored tensors:\n  lightning-det show {plain(finding.checkpoint)}")
    return " ".join(filter(None, sentences))


def _outcome(finding: Finding, phrases: Phrases, stops: bool) -> str | None:
    if stops and finding.check == "replica":
        return f"If they differ by design, pass {phrases.passing('on_divergence', 'warn')}."
    if stops:
        return (
            f"If the change is deliberate, pass {phrases.passing('branch', 'a-new-name')} to accept it once, "
            'or on_divergence="warn" to accept any.'
        )
    if finding.when.moment == END or finding.ends_run:
        return None
    if finding.changes_training:
        return "Training goes on as a new branch: resumes from its later checkpoints are compared with this run."
    return "The training itself is unchanged so far, and is still being compared."


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
