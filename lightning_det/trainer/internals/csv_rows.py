"""The rows of a fit's CSV loggers, which go into each of the job's saves.

At each start such a logger begins an empty file, in a new folder or over the earlier one. Only rank 0 has the files.
"""

import csv
import io
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from lightning_det.trainer.namespaces import is_a

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def _writers(trainer: "Trainer") -> list[Any]:
    loggers: list[Any] = trainer.loggers if trainer.is_global_zero else []
    return [logger.experiment for logger in loggers if is_a(logger, "loggers.CSVLogger")]


def csv_texts(trainer: "Trainer") -> list[str]:
    return [_text_of(writer) for writer in _writers(trainer)]


def _text_of(writer: Any) -> str:
    with suppress(OSError):  # no row has been logged yet, or the disk is full and the save will say so
        writer.save()
        return writer._fs.cat_file(writer.metrics_file_path).decode(errors="surrogateescape")
    return ""


def restore_csv_texts(trainer: "Trainer", texts: list[str]) -> None:
    """The rows that this start has logged so far are among them. A writer appends under the columns that it knows."""
    for writer, text in zip(_writers(trainer), texts, strict=False):
        if text:
            writer._fs.pipe_file(writer.metrics_file_path, text.encode(errors="surrogateescape"))
            writer.metrics_keys = next(csv.reader(io.StringIO(text)))
            writer.metrics = []
