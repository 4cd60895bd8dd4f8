"""Attaches each Trainer of this process as it begins to train, for `lightning-det run`."""

from functools import partial, wraps
from typing import TYPE_CHECKING, Any

from lightning_det.transformers.interface import attach, attached_to

if TYPE_CHECKING:
    from transformers import Trainer


def attach_to_each_training() -> None:
    from transformers.trainer import Trainer

    stock = Trainer.train

    @wraps(stock)
    def train(trainer: "Trainer", *arguments: Any, **options: Any) -> Any:
        if attached_to(trainer):  # this call then comes from `Attached.train`
            return stock(trainer, *arguments, **options)
        return attach(trainer).train(partial(stock, trainer), *arguments, **options)

    Trainer.train = train
