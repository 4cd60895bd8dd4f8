"""The further runs that lead from a difference to its cause."""

import re
from dataclasses import replace
from operator import itemgetter
from typing import Any

from lightning_det.diagnose.job import Job
from lightning_det.diagnose.runs import causes
from lightning_det.diagnose.runs.causes import Cause
from lightning_det.diagnose.runs.recording import LENGTH, Contrast, Recording, contrast
from lightning_det.diagnose.runs.script import Script
from lightning_det.diagnose.trace.origins import Origin, find_origin
from lightning_det.ledger.environment import changes
from lightning_det.ledger.record import VALIDATION

# A checkpoint holds the weights, the seed and the generators, so a run with these faults can still resume.
_CURED_BY_A_CHECKPOINT = ("seed", "initial_state", "generator")
_TRAINING = ("loss", "grad", "param")

Found = tuple[int, Origin]


class Search:
    """Each further run is like the contrast's `a` or like its `b`, and stops after the step that differed."""

    def __init__(self, script: Script, found: Contrast, job: Job) -> None:
        assert found.finding
        self._script = script
        self._found = found
        self._finding = found.finding
        self._a = found.a
        self._b = found.b
        self._whole = job
        self._is_cured = False
        self._tried: dict[frozenset[str], bool] = {}
        self._like_a = replace(job, stop_at=found.finding.when.batch + 1)
        self._like_b = replace(self._like_a, resumes=found.b.job.resumes)

    def why_it_does_not_repeat(self, resumed: Contrast | None) -> Cause:
        """The resume was given the first run's seed, weights and generators, so a match there confirms those causes."""
        self._is_cured = bool(resumed and not resumed.finding and _differs_within(self._found, resumed, *_TRAINING))
        found = self._found
        kinds = self._finding.differing
        if cause := self._plain_cause():
            return cause
        initial = found.differing(lambda notes: _flat(notes["state_at_start"], "param", "buffer"))
        seeds = [run.notes[self._finding.ranks[0]]["seeds"] for run in (self._a, self._b)]
        if seeds[0] != seeds[1] and (initial or "batch" in kinds or "rng" in kinds):
            return causes.suspected(causes.no_seed(seeds, initial, self._finding), unless=self._is_cured)
        rngs = found.differing(itemgetter("generators"))
        if initial:
            if self._follows_hash_seed():
                return causes.hash_seed(self._finding, initial, None)
            return causes.initial_state(initial, rngs)
        private = found.differing(itemgetter("data_generators")) if "batch" in kinds else []
        is_tried = resumed and _differs_within(found, resumed, "batch")
        if private and resumed and is_tried and not _differs_within(resumed, resumed, "batch"):
            return causes.suspected(causes.data_rng(private, self._finding), unless=len(private) == 1)
        if private and self._a.why_no_resume:
            return causes.suspected(causes.data_rng(private, self._finding))
        rngs = list(dict.fromkeys([*rngs, *private]))
        return self._traced_cause(found.differing(itemgetter("attributes_at_start")), rngs)

    def why_it_does_not_resume(self, repeated: Contrast, repeats_cause: Cause | None) -> Cause:
        if repeats_cause and repeats_cause["type"] not in _CURED_BY_A_CHECKPOINT:
            return causes.as_above()
        lost = self._found.differing(itemgetter("attributes_midway"))
        if not repeats_cause:  # the script repeats, so what differs between whole runs, such as a time, is harmless
            harmless = repeated.differing(itemgetter("attributes_midway"))
            lost = [name for name in lost if name not in harmless]
        kept = dict.fromkeys(name for notes in self._a.notes for name in notes["kept"])
        if needed := self._needed([name for name in kept if name in lost]):
            return causes.lost_attributes(needed)
        if repeats_cause:
            return causes.as_above()
        return self._plain_cause() or self._traced_cause(lost, [])

    def _plain_cause(self) -> Cause | None:
        if changed := changes(*(run.history().tip.environment for run in (self._a, self._b))):
            return causes.environment(changed)
        if self._finding.kind == "position":
            return causes.position()
        return causes.length(self._a.batches.stop, self._b.batches.stop) if self._finding.kind == LENGTH else None

    def _run(self, purpose: str, job: Job, hash_seed: str, **changed: Any) -> Recording:
        recording = self._script.run(purpose, replace(job, **changed), hash_seed)
        recording.free_room()
        return recording

    def _follows_hash_seed(self) -> bool:
        """Whether both runs repeat under their own hash seeds. A single match could be a rare fault's luck."""
        a = self._a
        b = self._b
        purpose = "with PYTHONHASHSEED fixed"
        return a.hash_seed != b.hash_seed and not any(
            contrast(run, self._run(purpose, self._like_b, run.hash_seed)).finding for run in (a, b)
        )

    def _needed(self, names: list[str]) -> list[str]:
        """The fewest of these attributes that make the resume match when they are given back to it."""
        if len(names) > 1 and self._matches_with(names[:1]):  # the first name is the likeliest, and saves a bisection
            return names[:1]
        if not names or not self._matches_with(names):
            return []
        return self._fewest(names, [])

    def _fewest(self, names: list[str], beside: list[str]) -> list[str]:
        if len(names) == 1:
            return names
        first = names[: len(names) // 2]
        second = names[len(names) // 2 :]
        for half in (first, second):
            if self._matches_with(beside + half):
                return self._fewest(half, beside)
        first = self._fewest(first, beside + second)
        return first + self._fewest(second, beside + first)

    def _matches_with(self, names: list[str]) -> bool:
        purpose = "resumed with attributes given back"
        if (key := frozenset(names)) not in self._tried:
            run = self._run(purpose, self._like_b, self._b.hash_seed, given_back=names)
            self._tried[key] = not contrast(self._a, run).finding
        return self._tried[key]

    def _traced_cause(self, attributes: list[str], rngs: list[str]) -> Cause:
        finding = self._finding
        seed = self._a.hash_seed
        if finding.kind in ("lr", "hyperparameter"):
            if self._follows_hash_seed():
                return causes.hash_seed(finding, [], None)
            return causes.learning_rate(finding, [name for name in attributes if name.startswith("schedulers")])
        when = finding.when
        step = {"trace_from": when.batch, "trace_validation": when.moment == VALIDATION}
        purpose = f"with the operators of step {when.step} traced"
        # Tracing changes how PyTorch computes some gradients, so a traced run is compared with another traced run.
        one = self._run(purpose, self._like_a, seed, **step)
        # If the trace repeated run `a`, tracing with the hash seed of `b` also tests the hash seed as the cause.
        has_repeated = not self._b.job.resumes and not contrast(self._a, one).finding
        other = self._run(purpose, self._like_b, self._b.hash_seed if has_repeated else seed, **step)
        found = _origin(one, other)
        again = contrast(one, other).finding
        if has_repeated and seed != other.hash_seed and again:
            if not contrast(self._b, other).finding:
                return causes.hash_seed(finding, [], found)
            other = self._run(purpose, self._like_b, seed, **step)
            found = _origin(one, other)
            again = contrast(one, other).finding
        if not again:
            if self._follows_hash_seed():
                found = _origin(one, self._run(purpose, self._like_b, self._b.hash_seed, **step))
                return causes.hash_seed(finding, [], found)
            found = _origin(one, self._run(f"{purpose}, on other memory", self._like_b, seed, **step, filler=1))
        began_earlier = found and found[1].sort == "older" and when.batch > self._b.batches.start
        if (not found and "batch" not in finding.differing) or began_earlier or (again and again.when < when):
            steps = step | {"trace_from": self._b.batches.start, "stop_at": self._whole.stop_at}
            purpose = "with all steps traced"
            found = _origin(*(self._run(purpose, job, seed, **steps) for job in (self._like_a, self._like_b))) or found
        return self._cause_at(found, attributes, rngs)

    def _cause_at(self, found: Found | None, attributes: list[str], rngs: list[str]) -> Cause:
        finding = self._finding
        is_resume = bool(self._b.job.resumes)
        sort = found[1].sort if found else None
        phase = found[1].place["phase"] if found else None
        if found and sort == "operator":
            cause = causes.operator(found, self._a.history().tip.environment)
            return causes.operator_in_resume(cause) if is_resume else cause
        if found and sort == "uninitialized":
            return causes.uninitialized(found)
        if sort == "batch" or phase == "loading" or (not found and "batch" in finding.differing):
            data = [name for name in attributes if name.startswith(("train_dataloader", "datamodule"))]
            return causes.batch(finding, found, data, rngs, is_resume=is_resume)
        if sort == "generator" or ("rng" in finding.differing and sort != "older"):
            is_confirmed = sort == "generator" or (self._is_cured and len(finding.differing["rng"]) == 1)
            return causes.suspected(causes.rng(finding, found, rngs), unless=is_confirmed)
        if not found:
            return causes.not_found(attributes if is_resume else [])
        named = _mentioned(attributes, found[1])
        if is_resume:
            return causes.lost_state(found, named or attributes)
        return causes.other_path(found) if sort == "path" else causes.outside_value(finding, found, named)


def _differs_within(found: Contrast, resumed: Contrast, *kinds: str) -> bool:
    """Whether `found` has a difference of these kinds in the steps that the resume ran."""
    steps = (differ for when, differ in found.comparison.steps.values() if when.batch in resumed.b.batches)
    return any(differ.get(kind) for differ in steps for kind in kinds)


def _origin(one: Recording, other: Recording) -> Found | None:
    return find_origin(list(zip(one.traces(), other.traces(), strict=True)))


def _flat(state: dict[str, dict[str, int]], *kinds: str) -> dict[str, int]:
    return {name: digest for kind in kinds for name, digest in state.get(kind, {}).items()}


def _mentioned(attributes: list[str], origin: Origin) -> list[str]:
    lines = [origin.place, *origin.place["inside"], *origin.place["callers"]]
    words = {word for line in lines for word in re.findall(r"\w+", line["source"] or "")}
    return [name for name in attributes if name.rpartition(".")[2] in words]
