"""Migrates a checkpoint's entry from each released format to the next."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_det.compat.data import position
from lightning_det.compat.user_state import Migration, rngs_as_values, user_state
from lightning_det.ledger.tensors import without_wrappers
from lightning_det.objects.saving import Saved

Entry = dict[str, Any]
Snapshot = dict[str, Any]

_REPLACED_BY_USER_STATE = ("attributes", "unsaved", "settings", "script_data")
_VALIDATION_CHANGE = (
    "validations drew the same random numbers each time and now draw new ones, so their metrics are not compared"
)
_OLD_STREAM = "release 0.1.0 saved it, and drew a stream's random numbers in a way that could lose or repeat samples"


def migrated(entry: Entry, checkpoint: Mapping[str, Any]) -> Entry:
    """In the latest format. `checkpoint` is what lies around the entry."""
    if entry["formats"].get("checkpoint") == 1:
        entry = from_format_1(entry)
    if entry["formats"].get("checkpoint") == 2:
        entry = from_format_2(entry, set(map(without_wrappers, checkpoint.get("state_dict", ()))))
    return entry


def from_format_1(entry: Entry) -> Entry:
    def snapshot(old: Snapshot) -> Snapshot:
        kept = {name: value for name, value in old.items() if name != "seal"}
        digests = {kind: each | {"may_lack_names": kind == "buffer"} for kind, each in old["seal"].items()}
        added = {"rewind": {}, "digests": digests, "validated": old["position"]["validated"]}
        seeding = {"fit": 0, "apart": {}, "is_settled": True, "before_split": None}
        data = old["data"] | {"flaw_of_streams": _OLD_STREAM}
        return added | {"seeding": seeding} | kept | {"data": data}

    return _migrated(entry, 2, snapshot) | {"branches": [], "components": ["data", "generators"]}


def from_format_2(entry: Entry, weights: set[str]) -> Entry:
    def snapshot(old: Snapshot) -> Snapshot:
        seeding = {"first_seed": entry["seed"], "beside": {}, "branch": 0, "streams_lack_new_seed": False}
        batch_end = {"batch_end": {"arguments": old["batch_end"]}} if old.get("batch_end") else {}
        rest = _of_fit(old, weights) if "keys" in old["data"] else _of_loop(old)
        kept = {name: value for name, value in old.items() if name not in _REPLACED_BY_USER_STATE}
        return kept | rest | batch_end | {"seeding": seeding | old["seeding"]}

    components = [name for name in entry["components"] if name not in _REPLACED_BY_USER_STATE]
    return _migrated(entry, 3, snapshot) | {
        "components": components,
        "outside_tensors": None,
        "validation_change": _VALIDATION_CHANGE,
    }


def _of_fit(old: Snapshot, weights: set[str]) -> Snapshot:
    data = old["data"]
    buffers = {name for kind, name in old["tensors"] if kind == "buffer"}
    migration = Migration(of_model=True, weights=weights | buffers)
    found_by_request = data["requests"].get("train", {}).get("attributes", {})
    before_request = [_at_model(saved) for saved in Migration().values(found_by_request)]
    data = data | {key: position(data[key]) for key in ("position", "validation") if key in data}
    data["keys"] = {stage: {"keys": keys, "passes": {}} for stage, keys in data["keys"].items()}
    requests = data["requests"].items()
    data["requests"] = {stage: {"apart": {}} | _without(request, "attributes") for stage, request in requests}
    data = {"validation": None, "generators": {}, "length": [None, None]} | data
    now = migration.values(old.get("attributes", {}))
    return {"data": data, "user_state": user_state(now, {"train": before_request})}


def _at_model(saved: Saved) -> Saved:
    """A request's values called the model "self"."""
    root, *steps = saved["path"]
    return saved | Saved(path=("" if root == "self" else root, *steps))


def _of_loop(old: Snapshot) -> Snapshot:
    def of_script(state: dict[str, Any]) -> list[Saved]:
        return Migration().values(state["settings"]) + rngs_as_values(state["generators"])

    of_model = Migration(of_model=True).values(old["settings"])
    script = old["script_data"]
    now = of_model + (of_script(script["now"]) if script["now"] else [])
    for name, number in old["loader_numbers"].items():
        if name.rstrip("'").isidentifier() and number in old["data"]:
            now += Migration(loader=name.rstrip("'")).values(old["data"][number]["settings"])
    marks = {str(number): of_model + of_script(state) for number, state in enumerate(script["before_passes"])}
    data = {
        number: _without(each, "settings", "set_before_pass")
        | {"keys": {"keys": each["keys"], "passes": {}}, "position": position(each["position"])}
        for number, each in old["data"].items()
    }
    passes = old["generators"]["before_passes"]
    # The rates from before this epoch's passes are unknown, so no resume inside this epoch goes back to them.
    settings: dict[str, Any] = {"before_passes": [{} for _ in passes], "at_pass_start": {}}
    return {"data": data, "user_state": user_state(now, marks), "optimizer_settings": settings}


def _without(table: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in keys}


def _migrated(entry: Entry, version: int, snapshot: Callable[[Snapshot], Snapshot]) -> Entry:
    def rank(own: dict[str, Any]) -> dict[str, Any]:
        snapshots = {key: snapshot(own[key]) for key in ("now", "extended") if own[key]}
        return own | snapshots | {"records_before": 0}  # each checkpoint began a part of the ledger

    ranks = [own and rank(own) for own in entry["ranks"]]
    return entry | {"formats": entry["formats"] | {"checkpoint": version}, "ranks": ranks}
