"""The arguments of `Deterministic` and `DeterministicLoop`, checked at construction."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import wraps
from typing import Literal, ParamSpec, get_args

import fsspec

from lightning_det.core.job_options import DEFAULT_INTERVAL, interval_of, job_folder

Policy = Literal["auto", "raise", "warn"]
Requirement = Literal["verified", "restored"]
P = ParamSpec("P")

_ON_SEED = " To set the seed, call seed_everything(...) before you build the model."


@dataclass(frozen=True)
class Options:
    on_divergence: Policy
    ledger_dir: str | os.PathLike[str] | None
    every_n_steps: int
    per_rank_streams: bool
    warn_only: bool
    fill_uninitialized_memory: bool
    kernels: bool
    portable_dropout: bool
    steps_after_stop: int = 0
    track: Sequence[str] = ()
    ignore: Sequence[str] = ()
    branch: str | None = None
    require: Requirement | None = None
    autoresume: str | os.PathLike[str] | None = None
    autoresume_every: int | str = DEFAULT_INTERVAL

    @property
    def that_change_bits(self) -> dict[str, bool]:
        """These options belong to the environment."""
        return {name: getattr(self, name) for name in ("per_rank_streams", "kernels", "portable_dropout")}

    def __post_init__(self) -> None:
        if self.on_divergence not in get_args(Policy):
            raise ValueError(f"on_divergence must be 'auto', 'raise' or 'warn', not {self.on_divergence!r}.")
        if self.require not in (*get_args(Requirement), None):
            raise ValueError(f"require must be 'verified', 'restored' or None, not {self.require!r}.")
        if not isinstance(self.ledger_dir, str | os.PathLike | None) or self.ledger_dir == "":
            raise ValueError(f"ledger_dir must be a path, an fsspec URL or None, not {self.ledger_dir!r}.")
        if self.ledger_dir is not None:
            fsspec.get_filesystem_class(fsspec.utils.get_protocol(os.fspath(self.ledger_dir)))
        if type(self.every_n_steps) is not int or self.every_n_steps < 1:
            raise ValueError(f"every_n_steps must be an integer of 1 or more, not {self.every_n_steps!r}.")
        if type(self.steps_after_stop) is not int or self.steps_after_stop < 0:
            raise ValueError(f"steps_after_stop must be an integer of 0 or more, not {self.steps_after_stop!r}.")
        for name in ("track", "ignore"):
            paths = getattr(self, name)
            if isinstance(paths, str) or not isinstance(paths, Sequence) or not all(map(_is_name, paths)):
                raise ValueError(f'{name} must be a list of names, such as ["a", "b.c"], not {paths!r}.')
            object.__setattr__(self, name, tuple(dict.fromkeys(paths)))
        if self.branch is not None and not _is_name(self.branch):
            raise ValueError(f'branch must be a name, such as "halved-rate", or None, not {self.branch!r}.')
        if self.autoresume is not None:
            object.__setattr__(self, "autoresume", job_folder(self.autoresume))
        interval_of(self.autoresume_every)
        for switch in (option.name for option in fields(self) if option.type is bool):
            if not isinstance(getattr(self, switch), bool):
                raise ValueError(f"{switch} must be True or False, not {getattr(self, switch)!r}.")


def _is_name(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def naming_valid_arguments(constructor: Callable[P, None]) -> Callable[P, None]:
    """Python's own error names only the unknown argument. A `**kwargs` would hide the signature from LightningCLI."""

    @wraps(constructor)
    def checked(*args: P.args, **kwargs: P.kwargs) -> None:
        owner = constructor.__qualname__.partition(".")[0]
        valid = list(inspect.signature(constructor).parameters)[1:]
        if unknown := [name for name in kwargs if name not in valid]:
            advice = _ON_SEED if "seed" in unknown else ""
            raise TypeError(f"{owner} has no argument {unknown[0]!r}. It takes {', '.join(valid)}.{advice}")
        constructor(*args, **kwargs)

    return checked
