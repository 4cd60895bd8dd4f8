"""A run's loaders. It keys their draws, and as the component "data" it saves where each of them stands."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lightning_det.core.host import Host
from lightning_det.core.messages import Messages
from lightning_det.core.reporting import Reporting
from lightning_det.core.seeding import Seeding
from lightning_det.data.confirmation import Confirmation
from lightning_det.data.keying import Seeds
from lightning_det.data.kinds import limits_of
from lightning_det.data.loader import TRAIN, Surroundings
from lightning_det.data.loader_group import LoaderGroup
from lightning_det.data.slots import Slot, Slots
from lightning_det.ledger.ignored import Ignored
from lightning_det.state.user.watch import Watch


class Data:
    """A host whose framework iterates the loaders itself uses the groups directly, and saves them in its own way."""

    def __init__(
        self,
        host: Host,
        slots: Slots,
        seeding: Seeding,
        watch: Watch,
        ignored: Ignored,
        reporting: Reporting,
        messages: Messages,
    ) -> None:
        self.slots = slots
        self.flaw: str | None = None  # why the training data keeps any checkpoint from being exact
        self._host = host
        self._seeding = seeding
        self._watch = watch
        self._ignored = ignored
        self._reporting = reporting
        self._messages = messages
        self._has_trained = False
        self._open_slots: set[Slot] = set()
        self._stored: dict[Slot, Any] = {}  # until each is restored

    def add_group(
        self,
        slot: Slot,
        stage: str = TRAIN,
        *,
        seeds: Callable[[], Seeds] | None = None,
        shows_progress: bool = True,
        read_ahead: int = 2,
    ) -> LoaderGroup:
        """`read_ahead` is the most batches that the host may have pulled and not yet trained on."""
        surroundings = Surroundings(
            stage,
            seeds or (lambda: self._seeding.seeds),
            self._host.model,
            shows_progress and self._host.ranks.rank == 0,
            partial(self._ignored.covers, "batch"),
            self._watch.for_data(),
            dict if stage == TRAIN else self.slots.training_rngs,
        )
        self.slots[slot] = LoaderGroup(surroundings, look_back=read_ahead + 1)
        return self.slots[slot]

    def attach(self, group: LoaderGroup, loaders: list[Any]) -> None:
        """Puts the user's loaders into the group, and names those that cannot be resumed exactly."""
        group.attach(loaders)
        for loader in loaders:
            for cause, way_out in limits_of(loader, self._host.model, self._messages.warn):
                self._reporting.name_limit(cause, way_out)
                if group.surroundings.stage == TRAIN:
                    self.flaw = cause

    def open_pass(self, group: LoaderGroup, number: int) -> None:
        """Called on all ranks, for training loaders. It goes on with a pass that a resume has restored."""
        self._has_trained = True
        self._seeding.open_pass(group, number)

    def open_validation(self, group: LoaderGroup, moment: int) -> None:
        """Called inside `Run.validating`, where the global rngs are the validation's own."""
        group.surroundings.at_validation_start = self._seeding.digests()
        group.open(moment, self._seeding.digests)

    def restore_position(self, group: LoaderGroup, position: dict[str, Any], number: int) -> None:
        group.restore_position(position, number, partial(self._seeding.keys_for_streams, number))

    def workers_of_streams(self) -> dict[str, int]:
        group = self.slots.get(self._host.training_slot)
        return group.workers_of_streams() if group else {}

    def close(self) -> None:
        for group in self.slots.values():
            group.close()
            if self._has_trained:
                group.use_up_rngs()
        self._has_trained = False

    # The rest serves `Run.batches`: one loader in each slot, which the run iterates without reading ahead.

    def give(self, slot: Slot, loader: Any) -> None:
        group = self.slots.get(slot) or self.add_group(slot)
        if not any(known.loader is loader for known in group.loaders):
            self.attach(group, [loader])

    def batches(self, slot: Slot, number: int) -> Iterator[Any]:
        group = self.slots[slot]
        self._restore_slot(slot, thorough=False)
        self.open_pass(group, number)
        self._open_slots.add(slot)
        try:
            yield from group.batches()
        finally:
            self._open_slots.discard(slot)
        self._seeding.end_pass(group)

    def state_dict(self) -> dict[Slot, Any]:
        states = {}
        for slot, group in self.slots.items():
            states[slot] = {
                "position": group.stored_position(group.pulled if slot in self._open_slots else None),
                "pass": group.loaders[0].cursor.epoch,
                "keys": group.stored_keys(),
                "generators": group.stored_rngs(),
            }
        return states | self._stored

    def load_state_dict(self, state: dict[Slot, Any]) -> None:
        self._stored = dict(state)

    def confirm(self, *, thorough: bool) -> Confirmation:
        """Brings the loaders that the run has been given to their stored position."""
        return Confirmation.of_all([self._restore_slot(slot, thorough=thorough) for slot in self.slots])

    def _restore_slot(self, slot: Slot, *, thorough: bool) -> Confirmation:
        stored = self._stored.pop(slot, None)
        if not stored:
            return Confirmation()
        group = self.slots[slot]
        group.restore_rngs(stored["generators"], {})
        group.restore_keys(stored["keys"])
        self.restore_position(group, stored["position"], stored["pass"])
        return group.confirm(thorough=thorough)
