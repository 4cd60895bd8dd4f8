"""One rank's state at one moment, beyond what Lightning saves: taken from the run's parts, and given back."""

from typing import TYPE_CHECKING, Any

from lightning_det.internals import callbacks
from lightning_det.internals import position as at
from lightning_det.internals.ddp import capture_ddp, restore_ddp
from lightning_det.internals.logged import capture_logged, restore_logged
from lightning_det.resume.metrics import capture_metrics, restore_metrics
from lightning_det.resume.pruning import capture_pruning, restore_pruning

if TYPE_CHECKING:
    from lightning_det.run import Run

Snapshot = dict[str, Any]


def take(run: "Run", point: at.Point) -> Snapshot:
    trainer, position = run.trainer, run.position
    logged = capture_logged(trainer)
    accumulating = point.phase in at.AMONG_BATCHES and position.accumulating
    if point.phase == at.BATCH_START:  # a resume begins this batch again
        logged["first_loop_iter"] = False if position.batch_idx > 0 else None
        accumulating = position.batch_idx % trainer.accumulate_grad_batches > 0
    return {
        "position": position.capture(point),
        "data": run.loading.capture(point.phase),
        "generators": run.streams.capture(),
        "generators_before_batch": run.generators_before_batch if point.phase == at.BATCH_START else None,
        "gradients": run.gradients.capture(accumulating=accumulating),
        "modes": run.modes.capture(),
        "pruning": capture_pruning(run.tensors.modules()),
        "attributes": run.attributes.capture(),
        "metrics": capture_metrics(trainer),
        "logged": logged,
        "ddp": capture_ddp(trainer),
    }


def take_for_rewind(run: "Run") -> Snapshot:
    """For a resume that goes back to this moment from a checkpoint that is saved later."""
    return take(run, at.Point(run.position.phase)) | {"rewind": callbacks.capture_for_rewind(run.trainer)}


def take_at_validation_end(run: "Run", point: at.Point, before_validation: Snapshot) -> Snapshot:
    """Validation runs in eval mode, on forked generators and with its own log state. Training gets its own back."""
    now = take(run, point)
    now["validation_logging"] = {key: now["logged"][key] for key in ("first_loop_iter", "current_fx")}
    now["logged"]["first_loop_iter"] = before_validation["logged"]["first_loop_iter"]
    return now | {key: before_validation[key] for key in ("generators", "modes")}


def give_back(run: "Run", saved: Snapshot) -> None:
    trainer, phase = run.trainer, saved["position"]["phase"]
    epoch_started = phase in at.AMONG_BATCHES or phase == at.EPOCH_END
    callbacks.rearm_weight_averaging(trainer, run.position.at_epoch, epoch_started=epoch_started)
    callbacks.rewind(trainer, saved.get("rewind", {}))
    callbacks.restore_checkpointers(trainer, saved["checkpointers"])
    run.position.load_validation_counts(saved["position"])
    restore_pruning(run.tensors.modules(), saved["pruning"], lambda: callbacks.repeat_lottery_reset(trainer))
    run.attributes.restore(saved["attributes"])
    run.modes.restore(saved["modes"])
    run.extra_tensors.restore(saved["tensors"], trainer.strategy.root_device)
    run.gradients.restore(saved["gradients"])
    restore_metrics(trainer, saved["metrics"])
    restore_logged(trainer, saved["logged"])
    restore_ddp(trainer, saved["ddp"])
    run.streams.restore(saved["generators"])
    run.streams.set_states(saved["generators_before_batch"] or {})
    run.loading.restore(saved["data"])
