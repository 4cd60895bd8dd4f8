"""Ray Train starts a worker in a folder of its node. A ledger that would lie there goes to the run's storage."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from lightning_det.ledger.store import Store


def in_lasting_storage(store: Store) -> Store:
    if not (store.is_local and "ray.train" in sys.modules):
        return store
    # Ray raises these outside a worker, in its older interface, and in a trial of Tune.
    with suppress(RuntimeError, AttributeError, DeprecationWarning):
        storage = sys.modules["ray.train"].get_context().get_storage()
        ledger = Path(store.root).resolve()
        on_node = os.path.realpath(storage.local_working_directory)
        if not ledger.is_relative_to(on_node):
            return store
        path = f"{storage.experiment_fs_path}/{ledger.relative_to(on_node).as_posix()}"
        if storage.storage_filesystem.type_name == "local":
            return Store(path)
        from fsspec.implementations.arrow import ArrowFSWrapper

        return Store(f"storage://{path}", fs=ArrowFSWrapper(storage.storage_filesystem))
    return store
