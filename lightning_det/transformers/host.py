"""A Trainer, as the core sees it: what is trained, whose objects hold state, and what the run runs on."""

from collections import Counter
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from torch.nn.parallel import DistributedDataParallel

from lightning_det.core.host import Host
from lightning_det.core.phrases import Phrases
from lightning_det.ledger.tensors import Tensors
from lightning_det.objects.baseline import Change
from lightning_det.objects.holders import hide_attributes
from lightning_det.objects.owners import is_defined_in, is_from
from lightning_det.ranks.distributed import DistributedRanks
from lightning_det.ranks.group import Ranks, SingleProcess
from lightning_det.transformers.names import BOOKKEEPING, SET_BY_GENERATING, SET_BY_SAVING, TRL_BOOKKEEPING
from lightning_det.transformers.position import TrainerPosition

if TYPE_CHECKING:
    from transformers import Trainer

_ON_ADAPTERS = (
    "A PEFT checkpoint holds only its adapters, so the rest of the model must be built as it was. "
    "Call transformers.set_seed(...) before you build it."
)


def ranks_of(trainer: "Trainer") -> Ranks:
    return DistributedRanks(trainer.args.device) if trainer.args.world_size > 1 else SingleProcess()


def batching_of(trainer: "Trainer") -> dict[str, int]:
    """The settings that cut an epoch into steps."""
    return {
        "world size": trainer.args.world_size,
        "batch size": trainer._train_batch_size,
        "gradient_accumulation_steps": trainer.args.gradient_accumulation_steps,
    }


def _is_reporter(callback: Any) -> bool:
    """Whether `report_to` can name it. DVCLive's counts each call as a step, which would shift the user's curves."""
    kind = type(callback)
    return kind.__module__.startswith("transformers.integrations.") and kind.__name__ != "DVCLiveCallback"


class TransformersHost(Host):
    phrases = Phrases("attach(trainer, {})", "a callback", "Call transformers.set_seed(...)", has_commands=True)

    def __init__(self, trainer: "Trainer", position: TrainerPosition, loader: Any) -> None:
        super().__init__(trainer.model, trainer.args.device, ranks_of(trainer), position)
        self._trainer = trainer
        self._loader = loader
        self._is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        if is_from(("peft",), "PeftModel", trainer.model):
            self.phrases = replace(self.phrases, on_loading=_ON_ADAPTERS)
        is_trl = any(is_defined_in(("trl",), base) for base in type(trainer).__mro__)
        hide_attributes(type(trainer), BOOKKEEPING + TRL_BOOKKEEPING * is_trl)
        hide_attributes(type(trainer.state), [field.name for field in fields(trainer.state)])

    def optimizers(self) -> list[Any]:
        optimizer: Any = self._trainer.optimizer
        while is_from(("accelerate",), "AcceleratedOptimizer", optimizer):
            optimizer = optimizer.optimizer
        return [optimizer]

    def ddp_models(self) -> list[DistributedDataParallel]:
        modules = self._trainer.model_wrapped.modules() if self.ranks.size > 1 else ()
        return [module for module in modules if isinstance(module, DistributedDataParallel)]

    def callbacks(self) -> dict[str, Any]:
        """The user's, by their class's name. Of transformers' own, only early stopping has state that matters."""
        found = {}
        counts: Counter[str] = Counter()
        for callback in self._trainer.callback_handler.callbacks:
            name = type(callback).__name__
            if name == "EarlyStoppingCallback" or not is_defined_in(("transformers",), type(callback)):
                found[f"{name}_{counts[name]}" if counts[name] else name] = callback
                counts[name] += 1
        return found

    def roots(self) -> dict[str, Any]:
        return {
            "": self.model,
            "optimizer": self.optimizers()[0],
            "scheduler": self._trainer.lr_scheduler,
            "trainer": self._trainer,
            **self.callbacks(),
            "train_dataloader": self._loader,
        }

    def rng_holders(self) -> dict[str, Any]:
        return super().rng_holders() | self.callbacks()

    def metric_holders(self) -> dict[str, Any]:
        return super().metric_holders() | self.callbacks()

    def is_own_change(self, change: Change) -> bool:
        holder = change.place.attribute_of
        is_of_configuration = bool(holder and hasattr(holder.kind, "save_pretrained"))
        return change.place.key in SET_BY_GENERATING or (is_of_configuration and change.place.key in SET_BY_SAVING)

    def saves_root(self, name: str) -> bool:
        return name != "train_dataloader"

    def logged_names(self) -> set[str]:
        return set().union(*self._trainer.state.log_history)

    def saved_once(self, tensors: Tensors) -> tuple[str, ...]:
        return ("buffer",) if self._is_sharded else super().saved_once(tensors)

    def saves_from_any_rank(self) -> bool:
        return self._is_sharded or self._trainer.args.save_on_each_node

    def declared_seed(self) -> int:
        return self._trainer.args.seed

    def data_rank(self) -> int:
        return self.ranks.rank // (self._trainer.get_tp_size() * self._trainer.get_cp_size())

    def environment(self) -> dict[str, Any]:
        trainer = self._trainer
        return super().environment() | batching_of(trainer) | {"precision": trainer.accelerator.mixed_precision}

    def log_metrics(self, metrics: dict[str, float]) -> None:
        """Past `Trainer.log`, so that neither `log_history` nor the user's own callbacks get them."""
        trainer = self._trainer
        for callback in filter(_is_reporter, trainer.callback_handler.callbacks):
            callback.on_log(trainer.args, trainer.state, trainer.control, logs=dict(metrics), model=trainer.model)
