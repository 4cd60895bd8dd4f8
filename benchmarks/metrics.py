"""torchmetrics' counting metrics, with and without the package."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torchmetrics.functional import classification

from benchmarks.timing import OURS, report, seconds_under, take_turns
from lightning_det import deterministic_mode

MODES = {"nondeterministic": nullcontext, OURS: deterministic_mode}


def _workloads(device: str) -> dict[str, Callable[[], object]]:
    labels, pixels = torch.randint(1000, (2, 1024), device=device), torch.randint(21, (2, 4, 256, 256), device=device)
    scores, classes = torch.rand(1024, 100, device=device).softmax(1), labels[0] % 100
    return {
        "Macro F1, 1,000 classes": partial(classification.multiclass_f1_score, *labels, 1000),
        "Jaccard index, 4 x 256 x 256 pixels": partial(classification.multiclass_jaccard_index, *pixels, 21),
        "Binned AUROC, 100 classes": partial(classification.multiclass_auroc, scores, classes, 100, thresholds=9),
        "Calibration error": partial(classification.multiclass_calibration_error, scores, classes, 100),
    }


def measure(device: str) -> None:
    synchronize = torch.cuda.synchronize if device == "cuda" else bool
    for title, workload in _workloads(device).items():
        measures = {name: partial(seconds_under, mode, workload, 10, synchronize) for name, mode in MODES.items()}
        report(f"{title}, on {device}", take_turns(measures, 11), 1.5)
