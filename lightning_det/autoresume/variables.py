"""The environment variables in which `lightning-det run` passes its arguments to every process of its command."""

FOLDER = "LIGHTNING_DET_RUN"
INTERVAL = "LIGHTNING_DET_RUN_EVERY"
PROCESS = "LIGHTNING_DET_RUN_PROCESS"
START = "LIGHTNING_DET_RUN_START"  # a token that is new at each start of the command
# Each process sets this one for itself: what tells it from the others, and its seed.
SEED = "LIGHTNING_DET_RUN_SEED"
# The file that a folder has once a fit has begun in it.
LOCK_FILE = "autoresume.lock"
