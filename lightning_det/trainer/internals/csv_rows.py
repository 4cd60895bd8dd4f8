"""A CSVLogger with a fixed version deletes its file as it starts, and a resume would not write those rows again."""

import csv
from typing import Any

from lightning_det.trainer.namespaces import in_namespace


def append_to_existing_files(namespace: str) -> None:
    """For the rest of this process."""
    in_namespace(namespace, "loggers.csv_logs.ExperimentWriter")._check_log_dir_exists = _take_columns


def _take_columns(writer: Any) -> None:
    """The logger appends to a file that exists, under the columns that it knows."""
    if not writer._fs.isfile(writer.metrics_file_path):
        return
    with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
        writer.metrics_keys = next(csv.reader(file), [])
