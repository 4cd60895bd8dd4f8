"""The callback entry point through which `lightning-det check` and `replay` join a script.

Every `Trainer` loads it. It stands outside the package, since importing that registers its strategies.
"""

import os

JOB_VARIABLE = "LIGHTNING_DET_CHECK"


def callbacks() -> list[object]:
    if os.environ.get(JOB_VARIABLE):
        from lightning_det.diagnose.inside.takeover import take_over

        # The callbacks are added when `fit` is called, since only then is it known which the script has itself.
        take_over()
    return []
