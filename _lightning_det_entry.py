"""The callback entry point through which `lightning-det check` and `replay` join a script.

Every `Trainer` loads this file. It stands outside the package, since importing the package registers its strategies.
"""

import os

JOB_VARIABLE = "LIGHTNING_DET_CHECK"


def callbacks() -> list[object]:
    if os.environ.get(JOB_VARIABLE):
        from lightning_det.diagnose.inside.startup import join_lightning

        # The command adds its callbacks when `fit` is called, since the script's own are known only then.
        join_lightning()
    return []
