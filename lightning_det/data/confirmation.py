"""What a restored data position showed, when it was compared with the digests in the checkpoint."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Confirmation:
    compared: str | None = None  # in words, where anything was
    differing: tuple[str, ...] = ()  # the loaders that gave something else
    excuse: str | None = None  # why that need not be other data, with the way out
    flaw: str | None = None  # why the recorded steps are nothing to go by
