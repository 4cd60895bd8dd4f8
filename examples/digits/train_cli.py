"""LightningCLI: `python train_cli.py fit --config config.yaml`. Kill it whenever you like, and start it again."""

from digits import Classifier, Digits
from pytorch_lightning.cli import LightningCLI

import lightning_det

if __name__ == "__main__":
    cli = LightningCLI(Classifier, Digits)
    print(f"Weights: {lightning_det.fingerprint(cli.model.state_dict()):016x}")
