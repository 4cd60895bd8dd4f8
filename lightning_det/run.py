"""One call of `fit` on one rank: builds the parts, and holds them for each other."""

import os
import secrets
from contextlib import ExitStack
from typing import Any

import torch

from lightning_det.handback import Handback
from lightning_det.internals.ddp import fix_order_of_sums, stateful_hook
from lightning_det.internals.hooks import Hooks
from lightning_det.internals.loading import SEED_VARIABLE, TRAIN, Loading
from lightning_det.internals.loops import mixins_for
from lightning_det.internals.patches import Patches
from lightning_det.internals.position import Position
from lightning_det.internals.signals import Preemption
from lightning_det.kernels import uncovered_dropout
from lightning_det.ledger import environment
from lightning_det.ledger.ledger import Ledger
from lightning_det.ledger.recorder import Recorder
from lightning_det.ledger.replicas import Replicas
from lightning_det.ledger.report import Report
from lightning_det.ledger.store import DEFAULT_FOLDER, Store
from lightning_det.ledger.tensors import Tensors
from lightning_det.ledger.verdict import Verdict
from lightning_det.messages import Messages
from lightning_det.namespaces import in_every_namespace
from lightning_det.options import Options
from lightning_det.ranks import Ranks
from lightning_det.replication import replicated_parameters
from lightning_det.resume.attributes import Attributes
from lightning_det.resume.data.keying import Seeds
from lightning_det.resume.extra_tensors import ExtraTensors
from lightning_det.resume.gradients import Gradients
from lightning_det.resume.keys import derive
from lightning_det.resume.modes import Modes
from lightning_det.resume.streams import Streams
from lightning_det.resuming import Resuming
from lightning_det.saving import Saving
from lightning_det.steps import Steps

# The ranks compare notes once in this many batches, and at every checkpoint.
_BATCHES_BETWEEN_AGREEMENTS = 32
_OPTIONS_THAT_CHANGE_BITS = ("per_rank_streams", "kernels", "portable_dropout")
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class Run:
    modes: Modes

    def __init__(self, trainer: Any, callback: Any, options: Options, handbacks: list[Handback]) -> None:
        self.trainer, self._callback, self._options = trainer, callback, options
        self._module = trainer.lightning_module
        self._handbacks, report = handbacks, Report()
        for handback in handbacks:
            handback.report = report
        self._closing = ExitStack()
        self._has_begun_batches = False
        self.messages = messages = Messages(trainer)
        self.ranks = ranks = Ranks(trainer)
        self.identity = ranks.from_first(secrets.token_hex(8))
        self.hooks = Hooks(trainer)
        self.position = Position(trainer, self.hooks)
        self.preemption = Preemption(trainer, ranks)
        self.seeds = self._seeds_in_force()
        self.streams = Streams(trainer, messages.warn)
        self.loading = Loading(self)
        self.tensors = tensors = Tensors(trainer)
        self.extra_tensors = ExtraTensors(tensors)
        self.gradients = Gradients(trainer, tensors)
        self.attributes = Attributes(trainer, self.loading.users_loaders, messages.warn)
        self.recorder = Recorder(tensors, self.streams.digests, messages.warn)
        location = options.ledger_dir or os.path.join(trainer.default_root_dir, DEFAULT_FOLDER)
        store = Store(location, is_default=not options.ledger_dir)
        verdict = Verdict(report, options.on_divergence, messages)
        replicas = Replicas(ranks, lambda: replicated_parameters(trainer, tensors))
        self.ledger = Ledger(store, ranks, verdict, replicas, messages, options.every_n_steps)
        self.steps = Steps(self)
        self.saving = Saving(self)
        self.resuming = Resuming(self)
        self.generators_before_batch: dict[str, Any] | None = None
        self.patches = Patches(self)
        for role, (target, mixin) in mixins_for(trainer).items():
            self.patches.apply(role, target, mixin)

    def _seeds_in_force(self) -> Seeds:
        own = int(os.environ[SEED_VARIABLE]) if SEED_VARIABLE in os.environ else None
        shared = self.ranks.from_first(torch.initial_seed() if own is None else own)
        return Seeds(shared, shared if own is None else own, self.ranks.data_rank, self.trainer.strategy.root_device)

    def seed_for_new_rank(self, entry: dict[str, Any]) -> int:
        """Ranks that the user seeded differently stay different."""
        return entry["seed"] if self.seeds.own == self.seeds.shared else derive(entry["seed"], self.seeds.own)

    def environment(self) -> dict[str, Any]:
        chosen = {name: getattr(self._options, name) for name in _OPTIONS_THAT_CHANGE_BITS}
        return environment.describe(self.trainer) | chosen | self.loading.workers_of_streams()

    def has_its_callback(self) -> bool:
        return any(callback is self._callback for callback in self.trainer.callbacks)

    def can_describe(self, trainer: Any, module: Any) -> bool:
        """A save before the optimizers exist, or of another model than was fitted, gets no entry."""
        return trainer is self.trainer and module is self._module and hasattr(self, "modes")

    def note_limit(self, cause: str, way_out: str) -> None:
        """Differences are to be expected in such a run, so they only warn."""
        self.ledger.verdict.lenient = True
        self.messages.warn(f"this run cannot be resumed exactly: {cause}. {way_out}")

    def validation_key(self) -> int:
        return derive("validation", self.seeds.own, self.seeds.data_rank if self._options.per_rank_streams else 0)

    def split_streams(self) -> None:
        if self._options.per_rank_streams and self.ranks.size > 1:
            self.streams.split_by_rank(self.seeds.data_rank, self.loading.feeds[TRAIN].generators())

    def note_model(self) -> None:
        """Called once the model and its optimizers are as training will find them."""
        self.modes = Modes(self.tensors)
        self.saving.note_start()

    def prepare(self) -> None:
        """Called when Lightning has restored all that it restores."""
        trainer = self.trainer
        self.gradients.watch()
        holders = [holder for holder in (trainer.lightning_module, trainer.datamodule) if holder is not None]
        plain = {getattr(kind, hook) for kind in in_every_namespace("core.hooks.DataHooks") for hook in _TRANSFER_HOOKS}
        self._transfer_may_draw = any(
            getattr(type(item), hook) not in plain for item in holders for hook in _TRANSFER_HOOKS
        )
        if getattr(trainer, "_val_check_time_interval", None) is not None:
            self.note_limit("val_check_interval is a time, so validations fall on other steps", "Give it in batches.")
        if self._options.portable_dropout and (layers := uncovered_dropout(self._module)):
            self.messages.warn(
                f"portable_dropout cannot reach the dropout inside {', '.join(layers)}, whose masks depend on the "
                "device. Set their dropout to 0, or apply nn.Dropout outside them."
            )
        if self.resuming.is_ahead:
            self.resuming.choose_snapshot()
        elif not self.resuming.is_foreign:
            self.position.switch_off_restart_logic()

    def begin(self) -> None:
        """Starts a run that has no entry to resume from."""
        # A generator that nobody seeded starts from 64 random bits.
        if self.seeds.shared >= 2**32:
            self.messages.warn(
                "there seems to be no seed, so this run will resume exactly, but a new one will not repeat it. "
                "Call seed_everything(...) before you build the model."
            )
        self.split_streams()
        self.ledger.open(self.position.batches, self.seeds.shared, self.environment())
        if self.resuming.is_foreign:
            self.resuming.begin_foreign()

    def before_batch(self) -> None:
        if not self._has_begun_batches:
            self._has_begun_batches = True
            if summation := fix_order_of_sums(self.trainer):
                self._closing.callback(summation.close)
            if state := stateful_hook(self.trainer):
                self.note_limit(f"no checkpoint holds the communication hook's {state}", "Use a hook without state.")
        due = self.ranks.size > 1 and self.position.batches % _BATCHES_BETWEEN_AGREEMENTS == 0
        if due:
            self.ledger.agree()
        if (due or self.preemption.asks_in_every_step) and not self.position.resumed:
            self.preemption.act()
        self.loading.note_batch_start()
        if self._transfer_may_draw:
            self.generators_before_batch = self.streams.states(self.streams.globals | self.streams.watched())

    def finish(self) -> None:
        if self._has_begun_batches:
            self.steps.take_ending()
        self.ledger.agree(final=True)
        self.saving.note_end()

    def hand_back(self) -> None:
        """An agreed error is the same on all ranks, and whichever exits first must have left it."""
        raised = self.ledger.verdict.raised
        for handback in self._handbacks if raised or self.trainer.local_rank == 0 else ():
            handback.post(raised)

    def close(self) -> None:
        self.patches.remove()
        self.gradients.close()
        self.loading.stop_workers()
        self.ledger.close()
        self._closing.close()  # last, as it may have to wait
