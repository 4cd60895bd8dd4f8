"""Puts resumable loaders between the Trainer's loops and the user's loaders, inside Accelerate's wrappers."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from lightning_det.core.run import Run
from lightning_det.data.accelerate import inner_loader, is_dispatcher, reading_from
from lightning_det.data.confirmation import Confirmation
from lightning_det.data.loader import TRAIN, VAL
from lightning_det.data.loader_group import LoaderGroup
from lightning_det.objects.search import find_rngs
from lightning_det.state.stateful import Point
from lightning_det.transformers.look_ahead import LookAhead
from lightning_det.transformers.names import BOOKKEEPING
from lightning_det.transformers.position import TrainerPosition

if TYPE_CHECKING:
    from transformers import Trainer


class Loading:
    """The component "data" of a `train`."""

    def __init__(self, trainer: "Trainer", run: Run, position: TrainerPosition, loader: Any) -> None:
        self._trainer = trainer
        self._run = run
        self._position = position
        self._loader = loader
        self._group = run.data.add_group(TRAIN, shows_progress=not trainer.args.disable_tqdm)
        self._look_ahead = LookAhead(trainer, run, self._group, is_wrapped=inner_loader(loader) is not loader)
        # A dispatcher fills its last batch with samples of its first. No checkpoint may hold those.
        self._reads_again = is_dispatcher(loader) and run.ranks.size > 1
        self._at_pass_start: dict[str, Any] | None = None
        self._skipped = 0
        self._stored_keys: dict[Any, Any] = {}  # until an evaluation makes its loader

    @property
    def has_ended(self) -> bool:
        """Whether Accelerate, which reads ahead, has handed out the last batch."""
        return getattr(self._loader, "end_of_dataloader", False)

    def _consumed(self) -> int:
        return self._position.steps_in_epoch * self._trainer.args.gradient_accumulation_steps

    def pulls_of(self, batch: int) -> range:
        """Where that batch of the present step lies in the pass. Nothing is known of a dispatched one."""
        number = self._consumed() - self._trainer.args.gradient_accumulation_steps + batch
        return range(0) if self._reads_again else range(number, number + 1)

    def begin_epoch(self) -> None:
        """Does what the Trainer does to its loader. Called before a restore, which needs the loader in its group."""
        batch_sampler = getattr(getattr(self._loader, "batch_sampler", None), "batch_sampler", None)
        for holder in (self._loader, batch_sampler):
            if holder is not None and hasattr(holder, "set_epoch"):
                holder.set_epoch(self._position.epoch)
        self._run.data.give(TRAIN, inner_loader(self._loader))

    def skip_as_the_trainer_would(self) -> None:
        if self._group.streams or self._reads_again:
            self._skipped = self._consumed()
        else:
            position = {"pulled": self._consumed(), "cursors": []}
            self._run.data.restore_position(self._group, position, self._position.epoch)

    def batches(self) -> Iterator[Any]:
        skipped = self._skipped
        self._skipped = 0
        if self._position.left == "steps":
            with reading_from(self._loader, self._start_pass) as loader:
                yield from islice(loader, skipped, None)

    def _start_pass(self) -> Iterator[Any]:
        self._run.data.open_pass(self._group, self._position.epoch)
        batches = self._group.batches()
        if self._reads_again:
            self._at_pass_start = self._group.stored_position(0)
        return self._look_ahead.following(batches)

    @contextmanager
    def evaluating(self, loader: Any, number: int) -> Iterator[None]:
        """Keys the draws of an evaluation's loader of that number. A stream is read whole, as it is."""
        inner = inner_loader(loader)
        if inner is loader or isinstance(inner.dataset, IterableDataset):
            yield
            return
        run = self._run
        group = run.data.slots.get(number) or run.data.add_group(number, VAL)
        run.data.give(number, inner)
        if number in self._stored_keys:
            group.restore_keys(self._stored_keys.pop(number), self._built_for_this_evaluation(group))
        run.data.open_validation(group, run.validations.moment)
        with reading_from(loader, group.batches):
            yield

    def _built_for_this_evaluation(self, group: LoaderGroup) -> set[int]:
        """The ids of the generators that the trainer does not keep. They start from their seed in each evaluation."""
        passing = set(BOOKKEEPING) - {"_eval_dataloaders"}
        kept = find_rngs({name: value for name, value in vars(self._trainer).items() if name not in passing})
        return set(map(id, group.keyed_rngs().values())) - set(map(id, kept.values()))

    def state_at(self, point: Point) -> dict[str, Any]:
        if self._position.left != "steps":
            position = self._group.stored_position(None)
        else:
            position = self._at_pass_start or self._group.stored_position(self._consumed())
        return {
            "position": position,
            "keys": {slot: group.stored_keys() for slot, group in self._run.data.slots.items()} | self._stored_keys,
            "generators": self._group.stored_rngs(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        run = self._run
        assert run.resume
        self._group.restore_rngs(state["generators"], run.rngs.held())
        self._stored_keys = dict(state["keys"])
        self._group.restore_keys(self._stored_keys.pop(TRAIN))
        run.data.restore_position(self._group, state["position"], self._position.epoch)
        if self._position.left == "steps":
            self._skipped = self._consumed() if self._reads_again else 0
            self._look_ahead.resume(run.resume.snapshot["user_state"])

    def confirm(self, *, thorough: bool) -> Confirmation:
        return self._group.confirm(thorough=thorough)
