"""Each Python that `lightning-det run` starts imports this. It ends by importing any module that it hides."""

import os
import sys

try:
    from lightning_det.launch.startup import prepare_process
except ImportError:
    print(f"lightning-det: {sys.executable} lacks the package, so nothing that it trains is saved.", file=sys.stderr)
else:
    prepare_process()

sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
this = sys.modules.pop(__name__)
try:
    import sitecustomize  # noqa: F401
except ImportError:
    sys.modules[__name__] = this
