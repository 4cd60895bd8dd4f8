"""A small training script, as plain data. Its `repr` leaves out the defaults, and evaluates to it again."""

from dataclasses import dataclass, fields

SAMPLES_A_RANK = 32  # enough that no order repeats, and no slices fit together, by chance
BATCH_SIZE = 8


class _Brief:
    def __repr__(self):
        values = ((field, getattr(self, field.name)) for field in fields(self))
        shown = (f"{field.name}={value!r}" for field, value in values if value != field.default)
        return f"{type(self).__name__}({', '.join(shown)})"

    def _repr_pretty_(self, printer, cycle):
        """Hypothesis would print every field."""
        printer.text(repr(self))


@dataclass(frozen=True, repr=False)
class Randomness(_Brief):
    """Where a dataset or a sampler draws from."""

    library: str = "torch"
    # "global", "held", "lazy" (made on first use), "made each pass", "global, seeded each pass",
    # "global, seeded by worker_init_fn" or "held, seeded by worker_init_fn"
    home: str = "global"
    # "constant", "rank", "worker", "rank and worker", "pass", "worker_info.seed" or "global draw"
    seed: str = "constant"


@dataclass(frozen=True, repr=False)
class Loader(_Brief):
    # "map", or a stream that "draws", or one that "sorts" or "buffers" all samples at random and keeps its slice
    dataset: str = "map"
    randomness: Randomness = Randomness()
    sampler: str = "sequential"  # or "shuffle", "own", "own iterator", "own batches"
    order: Randomness = Randomness()  # of the user's own sampler
    generator: str | None = None  # the seed of `generator=`: "constant", "rank", or "shared" for the first loader's
    workers: int = 0
    persistent: bool = False
    stateful: bool = False
    plain: bool = False  # an iterable of batches, with no DataLoader
    salt: int = 0  # goes into each seed, so loaders are seeded alike only where this is equal

    @property
    def is_map(self):
        return self.dataset == "map"


@dataclass(frozen=True, repr=False)
class Program(_Brief):
    train: tuple[Loader, ...] = (Loader(),)
    val: tuple[Loader, ...] = ()
    ranks: int = 1
    epochs: int = 1
    seeding: str = "seed_everything"  # or "workers=True", or "by hand"
    seeds_by_rank: bool = False
    later_fits: tuple[str, ...] = ()  # what comes before each: "no seed", "same seed" or "other seed"
    built: str = "once"  # or "each fit", "in hooks", "in hooks, each epoch"
    distributed_sampler: bool = True
    sanity_check: bool = False
    saves: bool = False
    model_draws: bool = False

    @property
    def loaders(self):
        stages = {"train": self.train, "val": self.val}
        return {(stage, number): each for stage, loaders in stages.items() for number, each in enumerate(loaders)}

    @property
    def lightning_slices(self):
        """Whether Lightning adds a DistributedSampler, which it cannot do to a batch sampler of the user's own."""
        possible = all(loader.sampler != "own batches" for loader in self.loaders.values())
        return self.ranks > 1 and self.distributed_sampler and possible

    def seed_offset(self, fit):
        """What the script adds to its seed before this fit, or None if it does not seed."""
        return {"no seed": None, "same seed": 0, "other seed": 1000 * fit}[("same seed", *self.later_fits)[fit]]

    def start_of(self, fit):
        """The offset of the seed that this fit starts from, or None if it goes on with the numbers of the last."""
        is_seeded_by_ddp = self.ranks > 1 and self.seeding != "by hand"  # which repeats seed_everything in each fit
        offset = self.seed_offset(fit)
        return self.start_of(fit - 1) if offset is None and is_seeded_by_ddp else offset
