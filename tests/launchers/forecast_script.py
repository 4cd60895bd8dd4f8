"""Two of NeuralForecast's models, each of which builds its own Trainer. It never imports the package."""

import os
import signal

import numpy as np
import pandas as pd
from neuralforecast import NeuralForecast
from neuralforecast.models import MLP


class Killed(MLP):
    def training_step(self, *arguments):
        if str(self.global_step) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().training_step(*arguments)


series = pd.DataFrame({"unique_id": np.repeat(range(6), 40), "ds": np.tile(range(40), 6), "y": np.sin(range(240))})
sizes = {"h": 4, "input_size": 8, "hidden_size": 8, "batch_size": 2, "max_steps": 14, "val_check_steps": 4}
quiet = {"enable_progress_bar": False, "accelerator": "cpu", "devices": 1}
forecast = NeuralForecast([MLP(**sizes, **quiet), Killed(**sizes, **quiet, random_seed=2)], freq=1)
forecast.fit(series, val_size=4)
print("Forecasts", forecast.predict()[["MLP", "Killed"]].to_numpy().tolist())
