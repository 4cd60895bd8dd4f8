"""What Lightning's own callbacks need beyond their `state_dict` to go on where they were."""

from contextlib import suppress
from typing import Any

from lightning_det.internals.hooks import CHECKPOINTERS, Hooks
from lightning_det.namespaces import in_every_namespace, in_namespace_of
from lightning_det.resume.plain import NotPlainError, pack, unpack
from lightning_det.resume.streams import named_callbacks

_MODEL_CHECKPOINTS = in_every_namespace("callbacks.ModelCheckpoint")
_TIMERS = in_every_namespace("callbacks.Timer")
PROGRESS_BARS = in_every_namespace("callbacks.ProgressBar")
_WEIGHT_AVERAGERS = in_every_namespace("callbacks.StochasticWeightAveraging")
_BATCH_SIZE_FINDERS = in_every_namespace("callbacks.BatchSizeFinder")
_LEARNING_RATE_FINDERS = in_every_namespace("callbacks.LearningRateFinder")
_LARGEST_REWOUND_BYTES = 2**20


def _of_kind(trainer: Any, kinds: Any) -> dict[str, Any]:
    return {name: callback for name, callback in named_callbacks(trainer).items() if isinstance(callback, kinds)}


def capture_checkpointers(trainer: Any, saver: Any) -> dict[str, Any]:
    """`saver` is writing this very checkpoint, and will note that only afterwards."""
    return {
        callback.state_key: [trainer.global_step, False]
        if callback is saver
        else [callback._last_global_step_saved, getattr(callback, "_defer_save_until_validation", False)]
        for callback in _of_kind(trainer, _MODEL_CHECKPOINTS).values()
    }


def restore_checkpointers(trainer: Any, saved: dict[str, Any]) -> None:
    for callback in _of_kind(trainer, _MODEL_CHECKPOINTS).values():
        state = saved.get(callback.state_key, [trainer.global_step, False])
        callback._last_global_step_saved, callback._defer_save_until_validation = state


def early_stoppers(trainer: Any) -> dict[str, Any]:
    return _of_kind(trainer, in_every_namespace("callbacks.EarlyStopping"))


def lasting_stop(trainer: Any) -> list[str] | None:
    """Whether a requested stop belongs to the run, with the EarlyStopping callbacks that asked for it.

    Any other stop that takes effect at once, such as `max_time` or a pre-emption hook, only pauses the run.
    """
    if not trainer.should_stop:
        return None
    stoppers = [
        callback.state_key
        for callback in early_stoppers(trainer).values()
        if callback.stopped_epoch
        or callback.wait_count >= max(callback.patience, 1)
        or getattr(callback, "stopping_reason_message", None)
    ]
    timers = _of_kind(trainer, _TIMERS).values()
    out_of_time = any((left := timer.time_remaining()) is not None and left <= 0 for timer in timers)
    return stoppers if stoppers or not (out_of_time or trainer.fit_loop._can_stop_early) else None


def stop_still_holds(trainer: Any, stoppers: list[str] | None) -> bool:
    present = {callback.state_key for callback in early_stoppers(trainer).values()}
    return stoppers is not None and (not stoppers or not present.isdisjoint(stoppers))


def capture_for_rewind(trainer: Any) -> dict[str, Any]:
    """Lightning saves these as they are at the save. A resume from an earlier moment needs them as they were."""
    holders = _rewound(trainer)
    states = {}
    for name, holder in holders.items():
        with suppress(NotPlainError):
            if state := holder.state_dict():
                states[name] = pack(state, _LARGEST_REWOUND_BYTES)
    for name, group in _parameter_groups(trainer).items():
        with suppress(NotPlainError):
            states[name] = pack({key: value for key, value in group.items() if key not in ("params", "param_names")})
    return states


def rewind(trainer: Any, states: dict[str, Any]) -> None:
    device = trainer.strategy.root_device
    for name, holder in _rewound(trainer).items():
        if name in states:
            holder.load_state_dict(unpack(states[name], device))
    for name, group in _parameter_groups(trainer).items():
        group.update(unpack(states.get(name, {}), device))


def _rewound(trainer: Any) -> dict[str, Any]:
    # Checkpoint callbacks describe files and timers describe time, and neither goes back.
    callbacks = named_callbacks(trainer).items()
    holders = {name: callback for name, callback in callbacks if not isinstance(callback, (*CHECKPOINTERS, *_TIMERS))}
    return holders | {f"scheduler {number}": item.scheduler for number, item in enumerate(trainer.lr_scheduler_configs)}


def _parameter_groups(trainer: Any) -> dict[str, dict[str, Any]]:
    groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
    return {f"parameter group {number}": group for number, group in enumerate(groups)}


def show_epoch_in_progress_bars(trainer: Any, hooks: Hooks) -> None:
    hooks.call("on_train_epoch_start", _of_kind(trainer, PROGRESS_BARS))


def rearm_weight_averaging(trainer: Any, at_epoch: Any, *, epoch_started: bool) -> None:
    """StochasticWeightAveraging builds its scheduler, and begins its batch-norm epoch, in `on_train_epoch_start`."""
    module = trainer.lightning_module
    for callback in _of_kind(trainer, _WEIGHT_AVERAGERS).values():
        if callback._scheduler_state is None:
            continue
        groups = {name: dict(group) for name, group in _parameter_groups(trainer).items()}
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        with at_epoch(callback._latest_update_epoch):
            callback.on_train_epoch_start(trainer, module)
        if epoch_started and trainer.current_epoch == callback.swa_end + 1:
            callback.on_train_epoch_start(trainer, module)
        for name, group in _parameter_groups(trainer).items():
            group.update(groups[name])
        for name, buffer in module.named_buffers():
            buffer.copy_(buffers[name])


def repeat_lottery_reset(trainer: Any) -> None:
    """ModelPruning's first reset makes its copy of the initial weights share memory with the trained ones."""
    for callback in _of_kind(trainer, in_every_namespace("callbacks.ModelPruning")).values():
        if callback._use_lottery_ticket_hypothesis is True:
            callback.apply_lottery_ticket_hypothesis()


def capture_batch_sizes(trainer: Any) -> dict[str, int]:
    finders = _of_kind(trainer, _BATCH_SIZE_FINDERS).values()
    return {finder._batch_arg_name: finder.optimal_batch_size for finder in finders}


def keep_tuned_values(trainer: Any, hooks: Hooks, batch_sizes: dict[str, int]) -> Any:
    """A resume goes on with what the finders found. Within this context, they do not search again."""
    for finder in _of_kind(trainer, _BATCH_SIZE_FINDERS).values():
        if (name := finder._batch_arg_name) in batch_sizes:
            finder.optimal_batch_size = size = batch_sizes[name]
            in_namespace_of(trainer, "utilities.parsing.lightning_setattr")(trainer.lightning_module, name, size)
    return hooks.muted("on_fit_start", _of_kind(trainer, (*_BATCH_SIZE_FINDERS, *_LEARNING_RATE_FINDERS)))
