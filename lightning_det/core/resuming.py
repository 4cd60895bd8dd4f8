"""A resume, from top to bottom. The host's own restoring lies between these steps:

1. `Resume(...)` reads the entry and adopts the checkpoint's seeds, on which the host's set-up depends.
2. `go_to_position` sets the host's counters, once the host has loaded the weights.
3. `restore` gives each component its state, compares the result, and finds the steps to compare next.
"""

from collections.abc import Callable
from typing import Any

from lightning_det.core.entry import (
    SNAPSHOTS,
    Entry,
    RankEntry,
    Snapshot,
    any_rank_in,
    named,
    place_of,
    rank_in,
    segment_of,
)
from lightning_det.core.parts import Parts
from lightning_det.core.restore_check import RestoreCheck, Restored
from lightning_det.data.confirmation import Confirmation
from lightning_det.ledger.environment import changes
from lightning_det.ledger.finding import Finding, described
from lightning_det.ledger.record import STEP, When
from lightning_det.state.gradients import GradientState
from lightning_det.state.user.sharing import with_first_ranks

# Brings restored loaders to their position. Its argument `thorough` says that no recorded step will check them.
ConfirmData = Callable[..., Confirmation]


class Resume:
    """A checkpoint between its loading and its restoring."""

    def __init__(self, run: Parts, entry: Entry, path: Any) -> None:
        self._run = run
        self.entry = entry
        self.path = path
        own = rank_in(entry, run.ranks.rank) if entry["world_size"] == run.ranks.size else None
        self.is_own = own is not None  # if the checkpoint has no state for this rank, another rank's is used
        self.own = _with_shared_values(own, entry) if own else _stand_in(any_rank_in(entry))
        self.snapshot = self.own["now"]
        self.new_branch = None if run.options.branch in entry["branches"] else run.options.branch
        run.branches = [*entry["branches"], self.new_branch] if self.new_branch else list(entry["branches"])
        run.user_state.is_new_branch = bool(self.new_branch)
        self.has_new_seed = self._choose_seeds(own)
        self._check = RestoreCheck(run.host, run.recorder, run.ignored)

    def _choose_seeds(self, own: RankEntry | None) -> bool:
        """The checkpoint's seed wins, unless a new branch begins. Tells whether the run goes on with another."""
        run = self._run
        given = run.seeding.take_from_checkpoint(self.entry, own)
        if given and self.new_branch:
            run.seeding.begin_branch(given)
            run.user_state.new_seed = run.seeding.seeds.branch
            return True
        if given:
            run.messages.warn(
                f"this job's seed is {given.shared}, but the run goes on with the checkpoint's, {self.entry['seed']}. "
                f"To go on with the new seed, pass {run.host.phrases.passing('branch', f'seed-{given.shared}')}."
            )
        return False

    def match_optimizers_by_name(self) -> None:
        """For a host whose optimizers have been loaded by position already."""
        self._run.order.adopt(self.snapshot)
        self._run.order.reload_optimizers()

    def go_to_position(self) -> None:
        """A run that was stopped and now has steps left goes on from before its closing hooks."""
        self._check.take_state_as_loaded()
        for snapshot in filter(None, (self.own["extended"], self.own["now"])):
            self.snapshot = snapshot
            if self._run.position.go_to(snapshot["position"]):
                break

    def restore(self, confirm_data: ConfirmData) -> "LateData | None":
        """Called on all ranks. If nothing has differed, it returns the check for a loader that is given later."""
        run = self._run
        models_as_loaded = run.host.other_models()
        self._restore_components()
        restored = self._compare_with_fingerprints(models_as_loaded)
        late_data = self._start_comparing(restored, confirm_data)
        if self.has_new_seed:
            run.seeding.pass_new_seed_to_streams()
        return late_data

    def _restore_components(self) -> None:
        run = self._run
        saved = self.snapshot
        if self.entry["world_size"] != run.ranks.size:
            saved = run.position.rescale(saved, self.entry["world_size"] / run.ranks.size)
        run.components.restore(saved)
        run.extra_tensors.load_state_dict((self.entry["outside_tensors"] or {}) | saved["tensors"])
        if not (self.is_own and self.own["environment"]["per_rank_streams"]):
            run.split_rngs_by_rank()
        # A scheduler may have its turn before this process's first update, and torch would warn of that order.
        for optimizer in run.tensors.optimizers() if run.position.batches else ():
            optimizer._opt_called = True

    def _compare_with_fingerprints(self, models_as_loaded: dict[str, int]) -> Restored:
        run = self._run
        if self.entry["world_size"] != run.ranks.size:
            return Restored({"environment": ("world size",)})
        if not self.is_own:
            return Restored({"state": (f"rank {run.ranks.rank}",)})
        restored = self._check.compare(self.snapshot["digests"], self.path)
        # The host has loaded some of the callbacks' models, and others have only now come back as the user's state.
        # A callback may also come or go between the runs.
        saved = self.own["callback_models"]
        now = run.host.other_models()
        models = tuple(
            name
            for name, as_loaded in models_as_loaded.items()
            if name in saved and saved[name] not in (as_loaded, now.get(name))
        )
        if models:
            restored.differing["callback"] = models
        return restored

    def _start_comparing(self, restored: Restored, confirm_data: ConfirmData) -> "LateData | None":
        run = self._run
        ledger = run.ledger
        evidence = run.reporting.evidence
        header = run.header()
        environment = header["environment"]
        evidence.add_environment_changes(_changes_on_any_rank(run, self.own["environment"], environment))

        flaw = self._flaw()
        place = place_of(self.entry, run.ranks.rank)
        unverifiable = None
        if flaw:
            unverifiable = f"the {named(self.path)} is not exact: {flaw}. This run may differ from an uninterrupted one"
        elif restored.differing and not self.new_branch:
            finding = self._finding_of(restored)
            ledger.add_finding(finding)
            place = None if finding.changes_training else place
        elif self.entry["ledger"] and not place and not restored.differing:
            unverifiable = (
                f"the run that saved the {named(self.path)} could not write its ledger, so no step can be compared"
            )
        ledger.start_comparing(place, environment, unverifiable, self.path, self.new_branch)

        data = confirm_data(thorough=not ledger.has_reference)
        if data.flaw:
            ledger.compare_nothing(unverifiable or data.flaw)
        run.user_state.lost_values.drop_those_back()
        ledger.check_coverage(run.coverage)
        self._accept_changes(restored)
        is_otherwise_alike = not (
            flaw or data.flaw or restored.differing or self.new_branch or evidence.environment_changes
        )
        if is_otherwise_alike:
            ledger.judge_data(data, _next_step(run), self.path)

        if self.new_branch and place:
            header["branched_at"] = place.part
            header["branched_after"] = place.records
        ledger.open(run.position.batches, header, None if flaw else segment_of(self.entry))
        return LateData(run, self.path, self.own["environment"]) if is_otherwise_alike else None

    def _flaw(self) -> str | None:
        """Why no resume from this checkpoint is exact, on any rank."""
        ranks = self._run.ranks
        of_ranks = ranks.exchange(self.snapshot.get("inexact"))
        flaw = self.entry["inexact"] or next(filter(None, of_ranks), None)
        if self.entry["outside_tensors"] is None and any(ranks.exchange(self._run.extra_tensors.outside_places())):
            return flaw or "it lacks the tensors that the optimizers train outside the module"
        return flaw

    def _finding_of(self, restored: Restored) -> Finding:
        return Finding(
            "restore",
            _next_step(self._run),
            (self._run.ranks.rank,),
            restored.differing,
            checkpoint=str(self.path or ""),
            altered=restored.altered,
        )

    def _accept_changes(self, restored: Restored) -> None:
        """A change by a new branch or by a start hook is no error. The recorded steps, if any, check it."""
        run = self._run
        evidence = run.reporting.evidence
        evidence.new_branch = self.new_branch
        if self.new_branch and all(run.ranks.exchange(run.ledger.has_reference)):
            evidence.environment_changes = []  # the branch's first run was made in this environment
        changed = restored.differing | restored.changed_by_hook
        if self.new_branch and changed:
            change = f"the branch {self.new_branch!r} begins with another {described(changed)}"
            is_understood = changed.keys() <= {"lr", "hyperparameter", "environment"}
        elif restored.changed_by_hook:
            change = f"{run.host.phrases.users_code} changed {described(restored.changed_by_hook)} after the loading"
            run.advice.changed_at_start = change
            is_understood = restored.is_switch_of_mode
        else:
            return
        evidence.accepted_change = change
        if not (is_understood or run.ledger.has_reference):
            run.ledger.mark_unverifiable(f"{change}, and the ledger has no later step to check that against")


class LateData:
    """Judges a loader that the host is given only after the restore."""

    def __init__(self, run: Parts, path: Any, saved_environment: dict[str, Any]) -> None:
        self._run = run
        self._path = path
        self._saved_environment = saved_environment

    def environment_changes(self) -> list[str]:
        """The loader's workers belong to the environment."""
        return changes(self._saved_environment, self._run.environment())

    def judge(self, data: Confirmation) -> None:
        self._run.ledger.judge_data(data, _next_step(self._run), self._path)


def _changes_on_any_rank(run: Parts, saved: dict[str, Any], present: dict[str, Any]) -> list[str]:
    return [change for of_rank in run.ranks.exchange(changes(saved, present)) for change in of_rank]


def _next_step(run: Parts) -> When:
    when = run.position.when(run.position.batches, STEP)
    return when._replace(batch_idx=when.batch_idx + 1)


def _with_shared_values(own: RankEntry, entry: Entry) -> RankEntry:
    """The user's values that this rank had in common with rank 0 are stored there alone."""
    first = entry["ranks"][0] or own
    whole = own.copy()
    for key in SNAPSHOTS:
        snapshot = own[key]
        of_first = first[key]
        if snapshot and of_first:
            whole[key] = snapshot | Snapshot(
                user_state=with_first_ranks(snapshot["user_state"], of_first["user_state"])
            )
    return whole


def _stand_in(other: RankEntry) -> RankEntry:
    """For a rank that has no state of its own: another's, without the tensors that may be shards or not its own."""
    stand_in = other.copy()
    for key in SNAPSHOTS:
        if snapshot := other[key]:
            buffers = {place: tensor for place, tensor in snapshot["tensors"].items() if place[0] == "buffer"}
            gradients = GradientState(pending={}, present=snapshot["gradients"]["present"])
            stand_in[key] = snapshot | Snapshot(tensors=buffers, gradients=gradients)
    return stand_in
