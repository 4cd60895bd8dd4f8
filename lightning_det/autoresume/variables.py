"""The environment variables in which `lightning-det run` passes its arguments to every process of its command."""

FOLDER = "LIGHTNING_DET_RUN"
INTERVAL = "LIGHTNING_DET_RUN_EVERY"
PROCESS = "LIGHTNING_DET_RUN_PROCESS"
# The file that a folder has once a fit has begun in it.
LOCK_FILE = "autoresume.lock"
