"""The names that `Trainer(strategy=...)` takes."""

from typing import Any


def register(registry: Any, *, ddp: type, fsdp: Any, horovod: type) -> None:
    entries: dict[str, tuple[type, dict[str, Any]]] = {
        "det_ddp": (ddp, {}),
        "det_ddp_spawn": (ddp, {"start_method": "spawn"}),
        "det_ddp_find_unused_parameters_true": (ddp, {"find_unused_parameters": True}),
        "det_fsdp": (fsdp, {}),
        "det_horovod": (horovod, {}),
    }
    for name, (strategy, options) in entries.items():
        registry.register(name, strategy, description=strategy.__doc__, override=True, **options)
    # For the names in this list, Lightning says that FSDP needs a GPU.
    fsdp.get_registered_strategies().append("det_fsdp")
