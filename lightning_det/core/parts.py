"""What one run on one rank is made of. Each part is built after the parts that it needs."""

import os
from typing import Any

from lightning_det.core.advice import Advice
from lightning_det.core.components import Components
from lightning_det.core.data import Data
from lightning_det.core.hazards import Hazards
from lightning_det.core.host import Host
from lightning_det.core.ledger import Ledger
from lightning_det.core.marks import Marks
from lightning_det.core.messages import Messages
from lightning_det.core.observer import Observer
from lightning_det.core.options import Options
from lightning_det.core.replicas import Replicas
from lightning_det.core.reporting import Reporting
from lightning_det.core.seeding import Seeding
from lightning_det.core.stops import Stops
from lightning_det.core.validations import Validations
from lightning_det.data.slots import Slots
from lightning_det.ledger import environment
from lightning_det.ledger.coverage import Coverage
from lightning_det.ledger.header import RunSettings
from lightning_det.ledger.ignored import Ignored
from lightning_det.ledger.ray_storage import in_lasting_storage
from lightning_det.ledger.recorder import Recorder
from lightning_det.ledger.report import Report
from lightning_det.ledger.store import DEFAULT_FOLDER, Store
from lightning_det.ledger.tensors import Tensors
from lightning_det.objects.rngs import preserved
from lightning_det.state.aliases import Aliases
from lightning_det.state.dtensor import DTensorSeeding
from lightning_det.state.extra_tensors import ExtraTensors
from lightning_det.state.gradients import Gradients
from lightning_det.state.metrics import Metrics
from lightning_det.state.modes import Modes
from lightning_det.state.optimizer_keys import OptimizerKeys
from lightning_det.state.rngs import ModelRngs
from lightning_det.state.tensor_order import TensorOrder
from lightning_det.state.user.component import UserState
from lightning_det.state.user.tracked import Tracked
from lightning_det.state.user.watch import DataParts, Objects, Watch
from lightning_det.torch_internals.dynamic_shapes import dynamic_shapes


class Parts:
    def __init__(self, host: Host, options: Options, report: Report) -> None:
        self.host = host
        self.options = options
        self.ranks = host.ranks
        self.position = host.position
        self.observers: list[Observer] = []
        self.branches = [options.branch] if options.branch else []  # the deliberate changes that led to this run
        self.ignored = Ignored(options.ignore)
        self.messages = Messages(host.ranks.rank == 0, host.inform)
        self.reporting = Reporting(report, options, self.messages, host.phrases, self._log_metrics)
        self.stops = Stops(host.ranks, asks_in_every_step=host.asks_for_stops_in_every_step)
        self.seeding = Seeding(host.declared_seed, host.ranks, host.data_rank(), host.device)
        self.tensors = Tensors(host.model, host.optimizers)
        self._build_state()
        self._build_ledger()
        self._list_components()
        self.marks = Marks(self.components, self.recorder, self.extra_tensors)

    def _build_state(self) -> None:
        host = self.host
        slots = Slots()
        objects = Objects(
            host.roots,
            lambda: DataParts(slots.ids_of_samplers(), slots.ids_of_streams()),
            host.is_own_change,
            host.saves_root,
            host.saved_whole,
            host.logged_names,
        )
        watch = Watch(objects, self.tensors, host.device, self.options.track, self.options.ignore)
        self.user_state = UserState(watch, host.position.is_in_pass)
        self.tracked = Tracked(host.roots, self.options.track, host.device, self.messages.warn)
        self.data = Data(host, slots, self.seeding, watch, self.ignored, self.reporting, self.messages)
        self.rngs = ModelRngs(
            host.rng_holders, slots.rngs_of_streams, self.seeding.seeds_of_new_branch, host.device, self.messages.warn
        )
        self.validations = Validations(host.position, self.seeding, self.rngs, per_rank=self.options.per_rank_streams)
        self.gradients = Gradients(self.tensors)
        self.modes = Modes(self.tensors)
        self.order = TensorOrder(self.tensors)
        self.extra_tensors = ExtraTensors(self.tensors, host.device)

    def _build_ledger(self) -> None:
        host = self.host
        self.recorder = Recorder(
            self.tensors,
            self.rngs.digests,
            self.tracked.values if self.options.track else dict,
            self.extra_tensors.caches,
            self.ignored,
            self.messages.warn,
        )
        self.coverage = Coverage(self.tensors)
        self.advice = Advice(self.options, host.phrases, self.user_state)
        self.ledger = Ledger(
            store=in_lasting_storage(self._store()),
            ranks=host.ranks,
            reporting=self.reporting,
            replicas=Replicas(host.ranks, lambda: host.replicated_parameters(self.tensors)),
            messages=self.messages,
            options=self.options,
            advice=self.advice,
            hazards=Hazards(host.device, self.messages),
            lost_values=self.user_state.lost_values,
        )

    def _store(self) -> Store:
        root = self.host.default_ledger_root()
        if self.options.ledger_dir or root is None:
            return Store(self.options.ledger_dir or DEFAULT_FOLDER)
        return Store(os.path.join(root, DEFAULT_FOLDER))

    def _list_components(self) -> None:
        """All that any checkpoint holds beside the host's own state, in the order of restoring."""
        self.components = Components()
        add = self.components.add
        add("seeding", self.seeding)
        add("validation_generators", self.validations)
        add("compiled_shapes", dynamic_shapes, from_marks=False)
        add("position", self.position)
        add("tracked", self.tracked)
        add("user_state", self.user_state)
        add("aliases", Aliases(self.tensors))
        add("order", self.order)
        add("optimizer_keys", OptimizerKeys(self.tensors))
        add("modes", self.modes)
        add("gradients", self.gradients)
        add("metrics", Metrics(self.host.metric_holders))
        add("dtensor", DTensorSeeding(self.host.device))
        add("generators", self.rngs)
        add("data", self.data)

    def _log_metrics(self, metrics: dict[str, float]) -> None:
        """An uninterrupted run lacks this call, so what a logger draws in it is put back."""
        with preserved(self.rngs.globals.values()):
            self.host.log_metrics(metrics)

    @property
    def is_cut_off(self) -> bool:
        """After an exception, the other ranks may be anywhere, and asking them could hang."""
        return self.host.has_failed() and not self.stops.has_stopped_all_ranks

    def environment(self) -> dict[str, Any]:
        """All that must be equal for equal bits."""
        return {
            **environment.describe(self.host.device),
            **self.host.environment(),
            "world size": self.ranks.size,
            **self.options.that_change_bits,
            **self.data.workers_of_streams(),
        }

    def header(self) -> RunSettings:
        """What the ledger says of this run."""
        branch = self.branches[-1] if self.branches else None
        return {"seed": self.seeding.seeds.shared, "environment": self.environment(), "branch": branch}

    def split_rngs_by_rank(self) -> None:
        if self.options.per_rank_streams and self.ranks.size > 1:
            self.seeding.keep_unsplit_rngs()
            of_data = [*self.data.slots.training_rngs().values(), *self.host.rngs_of_other_data().values()]
            self.rngs.split_by_rank(self.seeding.seeds.data_rank, of_data)
