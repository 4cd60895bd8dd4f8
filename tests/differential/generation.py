"""Hypothesis strategies for programs. The first choice is always the plainest, since shrinking heads there."""

from dataclasses import replace

from hypothesis import strategies as st

from tests.differential.program import Loader, Program, Randomness

DATASETS = {
    "map-style": ("map",),
    "streams": ("draws", "sorts", "buffers"),
    "mixed": ("map", "draws", "map", "sorts", "buffers"),
}


def _one_of(*choices):
    return st.sampled_from(choices)


@st.composite
def _randomness(draw, homes, *, in_workers):
    library, home = draw(_one_of("torch", "numpy", "python")), draw(_one_of(*homes))
    if home == "global":
        return Randomness(library)
    seeds = ["constant", "rank"]
    if in_workers and home != "held":
        seeds += ["worker", "rank and worker", "worker_info.seed"]
    if home in ("held", "made each pass"):
        seeds.append("global draw")
    if home.endswith("each pass"):
        seeds.append("pass")
    return Randomness(library, home, draw(_one_of(*seeds)))


@st.composite
def _loaders(draw, datasets, salt):
    dataset, workers = draw(_one_of(*datasets)), draw(_one_of(0, 0, 1, 2))
    homes = ["global", "global", "held", "lazy"]
    homes += [] if dataset == "map" else ["made each pass", "global, seeded each pass"]
    homes += ["global, seeded by worker_init_fn", "held, seeded by worker_init_fn"] if workers else []
    options = {"randomness": draw(_randomness(homes, in_workers=workers > 0))}
    if workers:
        options["persistent"] = draw(st.booleans())
    if dataset == "map":
        options["sampler"] = draw(_one_of("sequential", "shuffle", "shuffle", "own", "own iterator", "own batches"))
        if options["sampler"].startswith("own"):
            options["order"] = draw(_randomness(["global", "held", "lazy", "made each pass"], in_workers=False))
    else:
        options["stateful"] = draw(st.booleans())
        options["plain"] = not workers and draw(st.booleans())
    if not options.get("plain"):
        options["generator"] = draw(_one_of(None, None, "constant", "rank"))
    return Loader(dataset, workers=workers, salt=salt, **options)


def _with_an_end(*loaders):
    """A sampler that is its own iterator never ends, and beside a stream Lightning has no length to stop it by."""
    if all(loader.is_map for loader in loaders):
        return loaders
    return tuple(replace(each, sampler="own") if each.sampler == "own iterator" else each for each in loaders)


@st.composite
def _stage(draw, datasets, salt):
    """Only loaders that are built alike are seeded alike: others would use their equal numbers at different rates."""
    first = draw(_loaders(datasets, salt))
    second = draw(_one_of(None, None, None, None, "seeded alike", "seeded apart", "shares generator", "unrelated"))
    if second is None:
        return (first,)
    if second == "unrelated":
        return _with_an_end(first, draw(_loaders(datasets, salt + 1)))
    if second == "seeded alike":
        return first, first
    shares = second == "shares generator" and first.generator
    return first, replace(first, salt=salt + 1, generator="shared" if shares else first.generator)


@st.composite
def programs(draw, datasets=DATASETS["mixed"]):
    train = draw(_stage(datasets, 0))
    val = draw(_stage(datasets, 2)) if draw(_one_of(False, False, True)) else ()
    ranks = draw(_one_of(1, 1, 2, 3))
    later_fits = draw(_one_of(0, 0, 0, 1, 1, 2))
    return Program(
        train,
        val,
        ranks,
        epochs=draw(_one_of(1, 2, 2, 3)),
        seeding=draw(_one_of("seed_everything", "workers=True", "by hand")),
        seeds_by_rank=ranks > 1 and draw(st.booleans()),
        later_fits=tuple(draw(_one_of("no seed", "same seed", "other seed")) for _ in range(later_fits)),
        built=draw(_one_of("once", "each fit", "in hooks", "in hooks, each epoch")),
        distributed_sampler=ranks == 1 or not draw(st.booleans()),
        sanity_check=bool(val) and draw(st.booleans()),
        saves=draw(_one_of(False, False, True)),
        model_draws=draw(st.booleans()),
    )
