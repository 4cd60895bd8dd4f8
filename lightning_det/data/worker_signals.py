"""Launchers signal a job's every process, but a loader's workers are needed until their rank has stopped."""


def outlast_stop_signals() -> None:
    """Called in each worker of a fit's loaders, before the user's `worker_init_fn`."""
