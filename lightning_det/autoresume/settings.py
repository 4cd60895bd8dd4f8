"""Where and how often a fit saves itself, by its options or by `lightning-det run`."""

import os
from dataclasses import dataclass

from lightning_det.autoresume import variables
from lightning_det.autoresume.folder import Folder, folder_at
from lightning_det.core.job_options import Interval, interval_of
from lightning_det.core.options import Options


@dataclass(frozen=True)
class Settings:
    folder: Folder
    interval: Interval
    is_by_command: bool


def settings_of(options: Options) -> Settings | None:
    """The command's folder takes the place of the script's."""
    path = os.environ.get(variables.FOLDER)
    if path:
        every = os.environ.get(variables.INTERVAL) or options.autoresume_every
        return Settings(folder_at(path), interval_of(every), is_by_command=True)
    if options.autoresume:
        return Settings(folder_at(options.autoresume), interval_of(options.autoresume_every), is_by_command=False)
    return None
