"""A save, from top to bottom."""

from lightning_det.core.entry import FORMATS, SNAPSHOTS, Entry, LedgerPlace, RankEntry, Snapshot
from lightning_det.core.parts import Parts
from lightning_det.ledger.record import VALIDATION
from lightning_det.ledger.tensors import State
from lightning_det.objects.plain import for_storing
from lightning_det.ranks.group import collect
from lightning_det.state.extra_tensors import by_place
from lightning_det.state.stateful import Point
from lightning_det.state.user.sharing import fingerprints_of, has_large_values, without_first_ranks

_AFTER_EXCEPTION = "it was saved inside a half-done step, after an exception"


def make_entry(run: Parts, point: Point, writer: str, *, whole_on_each_rank: bool) -> Entry:
    """Called on all ranks, unless this one is cut off. Without `whole_on_each_rank`, only rank 0's may be whole."""
    ledger = run.ledger
    has_ended = run.marks.run_has_ended
    if has_ended:
        point = run.position.end()
    next_batch = run.position.batches - point.repeats_batch
    state = run.recorder.state().digests()

    # A run that has diverged raises here, before it can leave a checkpoint.
    if not run.is_cut_off:
        if not has_ended:
            ledger.add_parameters(run.position.when(next_batch - 1, VALIDATION), state.get("param", ((), [])))
        ledger.agree()

    extra = run.extra_tensors
    tensors = extra.copy(extra.places_to_save(state, _ranks_own_places(run, state)))
    bookmark = ledger.bookmark()
    own = RankEntry(
        seed=run.seeding.seeds.own,
        environment=run.environment(),
        callback_models=run.host.other_models(),
        part=bookmark.part or None,
        records_before=bookmark.records,
        now=run.marks.now(point, state, tensors),
        extended=run.marks.extended(point, state, tensors),
    )
    _complete_user_state(run, own)

    formats = FORMATS.copy()
    formats["keys"] = run.seeding.seeds.version
    place = LedgerPlace(run=ledger.segment.run, segment=ledger.segment.name, batch=next_batch)
    return Entry(
        formats=formats,
        writer=writer,
        seed=run.seeding.seeds.shared,
        components=run.components.names,
        world_size=run.ranks.size,
        inexact=_AFTER_EXCEPTION if run.is_cut_off else point.flaw or run.data.flaw or run.host.flaw(),
        branches=list(run.branches),
        ledger=place if ledger.is_open and not run.marks.was_edited(state) else None,
        outside_tensors=extra.copy(place for place in extra.outside_places() if place not in tensors),
        ranks=_of_all_ranks(run, for_storing(own), whole_on_each_rank),
    )


def _ranks_own_places(run: Parts, state: State) -> list[tuple[str, str]]:
    """The tensors whose values on this rank the host's checkpoint lacks."""
    if run.is_cut_off or run.ranks.size == 1:
        return []
    kinds = run.host.saved_once(run.tensors)
    outside = set(run.extra_tensors.outside_places())
    own = {place: digest for place, digest in by_place(state).items() if place[0] in kinds or place in outside}
    everyones = run.ranks.exchange(own)
    savers = everyones if run.host.saves_from_any_rank() else everyones[:1]
    return [
        place
        for place, digest in own.items()
        if any(other.get(place) != digest for other in (everyones if place in outside else savers))
    ]


def _complete_user_state(run: Parts, own: RankEntry) -> None:
    """Adds the user's large values, but not those that rank 0 has too."""
    snapshots = {key: snapshot for key in SNAPSHOTS if (snapshot := own[key])}
    completed = run.user_state.complete([snapshot["user_state"] for snapshot in snapshots.values()])
    states = dict(zip(snapshots, completed, strict=True))
    if run.ranks.size > 1 and not run.is_cut_off:
        if run.ranks.rank == 0:
            run.ranks.broadcast({key: fingerprints_of(state) for key, state in states.items()})
        else:
            of_first_rank: dict[str, dict[object, int]] = run.ranks.broadcast({})
            states = {key: without_first_ranks(state, of_first_rank.get(key, {})) for key, state in states.items()}
    for key, snapshot in snapshots.items():
        snapshot["user_state"] = states[key]


def _of_all_ranks(run: Parts, own: RankEntry, on_each_rank: bool) -> list[RankEntry | None]:
    ranks = run.ranks
    if run.is_cut_off:
        return [own if rank == ranks.rank else None for rank in range(ranks.size)]
    is_large = any(_is_large(snapshot) for snapshot in (own["now"], own["extended"]) if snapshot)
    if not on_each_rank and any(ranks.exchange(is_large)):
        return collect(ranks, own)
    return list(ranks.exchange(own))


def _is_large(snapshot: Snapshot) -> bool:
    return bool(snapshot["tensors"] or snapshot["gradients"]["pending"] or has_large_values(snapshot["user_state"]))
