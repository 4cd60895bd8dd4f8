"""A resume's verdict in MLflow's file store."""

import pytest

from tests.support.namespace import pl
from tests.support.runs import AT_EPOCH_END, Recipe, train

pytestmark = pytest.mark.launchers


def test_the_run_that_goes_on_gets_the_verdict_once(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    recipe = Recipe(save=AT_EPOCH_END)
    first = pl.loggers.MLFlowLogger(tracking_uri=f"file:{tmp_path}/mlruns")
    source = train(tmp_path, recipe, logger=first).checkpoints[0]
    client = first.experiment

    def verdicts():
        names = [name for name in client.get_run(first.run_id).data.metrics if name.startswith("lightning_det")]
        return {name: [each.value for each in client.get_metric_history(first.run_id, name)] for name in names}

    assert verdicts() == {}
    second = pl.loggers.MLFlowLogger(tracking_uri=f"file:{tmp_path}/mlruns", run_id=first.run_id)
    train(tmp_path, recipe, "resumed", source, logger=second)
    assert verdicts() == {"lightning_det/status/verified": [1], "lightning_det/verified_steps": [8]}
