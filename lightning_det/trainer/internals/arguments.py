"""The Trainer's `deterministic` and `benchmark` arguments, which Lightning turns into flags and then forgets."""

from functools import cache, wraps
from typing import TYPE_CHECKING, Any

from lightning_det.namespaces import when_imported
from lightning_det.trainer.namespaces import in_namespace

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_NOTE = "_lightning_det_arguments"


@cache
def note_flag_arguments() -> None:
    """Each Trainer that is built from now on keeps them. The flags cannot tell, since anyone may set those."""

    def wrap(namespace: str) -> None:
        connector = in_namespace(namespace, "trainer.connectors.accelerator_connector._AcceleratorConnector")
        original = connector.__init__

        @wraps(original)
        def noting(self: Any, *arguments: Any, **options: Any) -> None:
            vars(self)[_NOTE] = {name: options.get(name) for name in ("deterministic", "benchmark")}
            original(self, *arguments, **options)

        connector.__init__ = noting

    when_imported(wrap)


def flag_arguments(trainer: "Trainer") -> dict[str, Any]:
    return vars(trainer._accelerator_connector).get(_NOTE, {})
