"""Libraries that seed themselves from the clock or the operating system, unless they are told otherwise."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning_det.objects.members import attributes_of
from lightning_det.objects.search import walk


@dataclass(frozen=True)
class Entropy:
    package: str
    what: str
    way_out: str
    shows_in: Callable[[Any, dict[str, Any]], bool]
    spoils_resume: bool = True  # or it only fills a generator, which is saved


def _has_random_seed(generator: Any) -> bool:
    """NumPy takes 128 bits from the system where it is given none."""
    sequence = getattr(generator, "bit_generator", None) or generator._bit_generator
    return sequence.seed_seq is not None and sequence.seed_seq.entropy >= 2**64


def _is_a(value: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(value).__mro__)


_KNOWN = (
    Entropy(
        "datasets",
        "a Hugging Face stream shuffles or interleaves",
        "Pass seed= to shuffle() and interleave_datasets()",
        lambda _, held: _has_random_seed(held["generator"]),
    ),
    Entropy(
        "webdataset",
        "webdataset's shuffle() draws",
        "Pass seed= to it, or use detshuffle()",
        lambda _, held: (
            held["f"].__name__ == "_shuffle"
            and len(held["args"]) < 3
            and held["kw"].get("seed") is held["kw"].get("rng") is None
        ),
    ),
    Entropy(
        "webdataset",
        "webdataset resamples its shards",
        "Use ResampledShards(..., deterministic=True)",
        lambda value, held: _is_a(value, "ResampledShards") and not held["deterministic"],
    ),
    Entropy(
        "webdataset",
        "webdataset shuffles its shards",
        "Pass a number as seed= to SimpleShardList",
        lambda value, held: _is_a(value, "SimpleShardList") and type(held["seed"]) is float,
    ),
    Entropy("lhotse", "lhotse draws", 'Pass a number as seed=, not "trng"', lambda _, held: held["seed"] == "trng"),
    Entropy(
        "monai",
        "MONAI's random transforms draw",
        "Call set_random_state(seed=...) on the outermost, or monai.utils.set_determinism(seed=...) before it is built",
        lambda value, _: _is_a(value, "Randomizable") and _is_a(value, "Transform") and _has_random_seed(value.R),
        spoils_resume=False,
    ),
    Entropy(
        "albumentations",
        "albumentations' transforms draw",
        "Pass seed= to the outermost Compose",
        lambda _, held: _has_random_seed(held["random_generator"]),
        spoils_resume=False,
    ),
)


def entropy_in(loader: Any, model: Any) -> Iterator[Entropy]:
    found = [value for _, value, _ in walk({"loader": loader}, [model])]
    packages = [{str(kind.__module__).partition(".")[0] for kind in type(value).__mro__} for value in found]
    # MONAI's own loader seeds the transforms.
    excused = (
        {"monai"}
        if any("monai" in each and _is_a(value, "DataLoader") for value, each in zip(found, packages, strict=True))
        else set()
    )
    for entropy in _KNOWN:
        candidates = [value for value, each in zip(found, packages, strict=True) if entropy.package in each - excused]
        if any(_shows(entropy, value) for value in candidates):
            yield entropy


def _shows(entropy: Entropy, value: Any) -> bool:
    with suppress(AttributeError, LookupError, TypeError, ValueError):  # it is another kind of that library's objects
        return bool(entropy.shows_in(value, attributes_of(value)))
    return False
