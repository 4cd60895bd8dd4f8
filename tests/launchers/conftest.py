import os

os.environ.update(RAY_USAGE_STATS_ENABLED="0", MLFLOW_DISABLE_TELEMETRY="true")


def pytest_ignore_collect(config):
    """Other targets must not need the libraries."""
    return config.option.markexpr != "launchers" or None
