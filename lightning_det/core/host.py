"""What the core asks of the loop that drives it."""

from typing import Any, Protocol

from lightning_det.core.snapshots import Snapshot
from lightning_det.data.confirmation import Confirmation
from lightning_det.ledger.record import When


class Loop(Protocol):
    """The host's counters, and its way to a stored position."""

    @property
    def batches(self) -> int:
        """The training batches begun since the start of the run."""

    @property
    def batch_begun(self) -> bool:
        """Whether the latest of them has yet to end."""

    def when(self, batch: int, moment: int) -> When: ...

    def go_to(self, position: Any) -> bool:
        """Sets the counters, and tells whether steps are left from there."""

    def rescale(self, saved: Snapshot, ratio: float) -> Snapshot:
        """After a change of world size, the same share of the epoch is another number of batches."""


class Host(Protocol):
    """What the host saves by itself, and what it runs on."""

    @property
    def is_cut_off(self) -> bool:
        """After an exception, the other ranks may be anywhere, and asking them could hang."""

    @property
    def is_sharded(self) -> bool: ...

    @property
    def flaw(self) -> str | None:
        """Why no checkpoint of this run can be exact."""

    def environment(self) -> dict[str, Any]: ...

    def confirm_data(self, *, thorough: bool) -> Confirmation:
        """Brings the restored loaders to their position. `thorough` says that no recorded step will check them."""

    def stored_weights(self, checkpoint: Any) -> dict[str, Any]:
        """Those of this rank's parameters and buffers that can be read from the file, to tell who is to blame."""

    def saved_once(self) -> tuple[str, ...]:
        """The kinds of tensor of which the host's checkpoint holds one rank's values only."""

    def replicated_parameters(self) -> set[str]:
        """The names of those that all ranks must hold equal copies of."""

    def other_models(self) -> dict[str, int]:
        """Digests of models beside the trained one, such as averaged weights. No step's record covers them."""
