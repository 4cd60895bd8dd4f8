import sys

from lightning_det.cli import main

sys.exit(main())
