"""The order in which stock Lightning's loops call their own methods, and what they count."""

import signal
from dataclasses import astuple

import pytest
import torch

from lightning_det.trainer.namespaces import in_namespace
from tests.support.namespace import pl
from tests.trainer.internals.assumptions import BATCHES, Journal, assumes, build, fit, note_calls


def checkpoint_after_an_epoch(folder):
    fit(folder, Journal()).save_checkpoint(path := folder / "run.ckpt")
    return path


@assumes("loops.py", "each hook is called from the method of the fit loop that is named after its phase")
def test_the_fit_loops_methods(tmp_path):
    trainer, module = build(tmp_path, limit_train_batches=1, limit_val_batches=0), Journal()
    methods = ("on_run_start", "on_advance_start", "advance", "on_advance_end", "on_run_end")
    note_calls(module.calls, trainer.fit_loop, *methods)
    trainer.fit(module)
    assert module.calls == [
        "on_fit_start",
        *("on_run_start", "on_train_start"),
        *("on_advance_start", "on_train_epoch_start"),
        *("advance", "on_train_batch_start", "on_train_batch_end"),
        *("on_advance_end", "on_train_epoch_end"),
        *("on_run_end", "on_train_end"),
    ]


@assumes("loops.py", "the epoch loop runs a batch in `advance`, and a validation in `on_advance_end`")
def test_the_epoch_loops_methods(tmp_path):
    trainer, module = build(tmp_path, limit_train_batches=1, limit_val_batches=1), Journal()
    loop, calls = trainer.fit_loop.epoch_loop, module.calls
    note_calls(calls, loop, "reset", "on_run_start", "advance", "on_advance_end")
    note_calls(calls, loop.automatic_optimization, "run")
    note_calls(
        calls, loop.val_loop, "_evaluation_step", "on_run_end", "_on_evaluation_end", "_on_evaluation_model_train"
    )
    trainer.fit(module)
    assert calls[calls.index("on_train_epoch_start") + 1 : calls.index("on_train_epoch_end")] == [
        *("reset", "on_run_start"),
        *("advance", "on_train_batch_start", "run", "on_train_batch_end"),
        *("on_advance_end", "_evaluation_step", "on_run_end", "on_validation_epoch_end"),
        *("_on_evaluation_end", "on_validation_end", "_on_evaluation_model_train"),
    ]


@assumes("loops.py", "`_should_check_val_fx` alone decides on a validation, and a requested stop makes it say yes")
def test_what_decides_on_a_validation(tmp_path):
    fit(tmp_path, usual := Journal())
    trainer, forced = build(tmp_path), Journal()
    trainer.fit_loop.epoch_loop._should_check_val_fx = lambda fetcher: True
    trainer.fit(forced)
    fit(tmp_path, stopped := Journal(on_train_batch_end=lambda module: setattr(module.trainer, "should_stop", True)))
    assert [module.calls.count("on_validation_end") for module in (usual, forced, stopped)] == [1, BATCHES, 1]
    assert stopped.calls.count("on_train_batch_end") == 1


@assumes("loops.py", "a resume restores the model and the callbacks before `on_fit_start`, and the loops after it")
def test_the_order_of_a_resume(tmp_path):
    path, steps = checkpoint_after_an_epoch(tmp_path), []
    trainer = build(tmp_path, max_epochs=2, limit_val_batches=0)
    note = dict.fromkeys(("on_fit_start", "on_train_start"), lambda module: steps.append(module.global_step))
    module = Journal(setup=None, configure_optimizers=None, **note)
    restores = ("restore_model", "restore_callbacks", "restore_loops", "restore_optimizers")
    note_calls(module.calls, trainer._checkpoint_connector, *restores)
    note_calls(module.calls, trainer, "_run_sanity_check", "_teardown")
    note_calls(module.calls, trainer.fit_loop, "run")
    trainer.fit(module, ckpt_path=path)
    assert module.calls[: module.calls.index("on_train_start")] == [
        *("setup", "restore_model", "restore_callbacks", "configure_optimizers", "on_fit_start"),
        *("restore_loops", "restore_optimizers", "_run_sanity_check", "run"),
    ]
    assert steps == [0, BATCHES] and module.calls[-2:] == ["on_train_end", "_teardown"]


@assumes("loops.py", "`_clip_gradients` is called once in each optimizer step, after the hooks, even with no clipping")
def test_gradients_pass_the_clipping(tmp_path):
    trainer, module = build(tmp_path, accumulate_grad_batches=2), Journal(on_before_optimizer_step=None)
    note_calls(module.calls, trainer.precision_plugin, "_clip_gradients")
    trainer.fit(module)
    order = ["on_before_optimizer_step", "_clip_gradients"]
    assert [call for call in module.calls if call in order] == order * 2 and trainer.global_step == 2


@assumes("loops.py", "`save_checkpoint` makes the checkpoint in `dump_checkpoint`, and `_teardown` follows an error")
def test_saving_and_failing(tmp_path):
    def save_and_fail(module):
        module.trainer.save_checkpoint(tmp_path / "run.ckpt")
        raise KeyError

    trainer, module = build(tmp_path), Journal(on_train_start=save_and_fail, on_save_checkpoint=None)
    note_calls(module.calls, trainer._checkpoint_connector, "dump_checkpoint")
    note_calls(module.calls, trainer, "_teardown")
    with pytest.raises(KeyError):
        trainer.fit(module)
    assert module.calls[-3:] == ["dump_checkpoint", "on_save_checkpoint", "_teardown"]


@assumes("position.py", "the counters (ready, started, processed, completed) stand as listed at each hook")
@pytest.mark.parametrize(
    ("hook", "epochs", "batches"),
    [
        ("on_train_start", (0, 0, 0, 0), (0, 0, 0, 0)),
        ("on_train_epoch_start", (1, 0, 0, 0), (0, 0, 0, 0)),
        ("on_train_batch_start", (1, 1, 0, 0), (1, 0, 0, 0)),
        ("on_train_batch_end", (1, 1, 0, 0), (1, 1, 1, 0)),
        ("on_validation_end", (1, 1, 0, 0), (1, 1, 1, 1)),
        ("on_train_epoch_end", (1, 1, 1, 0), (1, 1, 1, 1)),
        ("on_train_end", (1, 1, 1, 1), (1, 1, 1, 1)),
    ],
)
def test_the_counters(tmp_path, hook, epochs, batches):
    seen = []

    def look(module):
        state = module.trainer.fit_loop.state_dict()
        for name in ("epoch_progress", "epoch_loop.batch_progress"):
            seen.append(tuple(state[name]["total"][count] for count in ("ready", "started", "processed", "completed")))

    fit(tmp_path, Journal(**{hook: look}), limit_train_batches=1)
    assert seen == [epochs, batches]


@assumes("position.py", "`current_epoch` is the count of completed epochs, and `batch_idx` follows the ready batches")
def test_what_the_public_counts_read(tmp_path):
    trainer = build(tmp_path)
    epochs, batches = trainer.fit_loop.epoch_progress.current, trainer.fit_loop.epoch_loop.batch_progress.current
    epochs.ready, epochs.started, batches.ready = 9, 9, 5
    assert (trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_idx) == (0, 4)
    epochs.processed = epochs.completed = 7
    assert trainer.current_epoch == 7


@assumes("position.py", "loading a loop's state sets its counters as given, and `_restarting` turns its guessing on")
def test_loading_a_position(tmp_path):
    states = []
    fit(tmp_path, Journal(on_train_batch_end=lambda module: states.append(module.trainer.fit_loop.state_dict())))
    loop = build(tmp_path).fit_loop
    assert not loop.restarting
    loop.load_state_dict(states[1])
    assert loop.restarting and loop.epoch_loop.restarting
    assert sorted(astuple(loop.epoch_loop.batch_progress.current)) == [1, 2, 2, 2]
    loop._restarting = False
    assert not loop.restarting


@assumes("signals.py", "SIGTERM only sets `received_sigterm`, and a loop raises SIGTERMException after the batch")
def test_sigterm_takes_effect_after_the_batch(tmp_path):
    trainer, module = build(tmp_path), Journal(on_train_batch_start=lambda _: signal.raise_signal(signal.SIGTERM))
    note_calls(module.calls, trainer._signal_connector, "_sigterm_notifier_fn")
    with pytest.raises(in_namespace(pl.__name__, "utilities.exceptions.SIGTERMException")):
        trainer.fit(module)
    assert module.calls[-3:] == ["on_train_batch_start", "_sigterm_notifier_fn", "on_train_batch_end"]
    assert trainer.received_sigterm


@assumes("signals.py", "signal handlers are looked up after `setup`, so that a callback can still replace them")
def test_signal_handlers_are_registered_late(tmp_path):
    trainer, module = build(tmp_path), Journal(setup=None)
    note_calls(module.calls, trainer._signal_connector, "register_signal_handlers")
    trainer.fit(module)
    assert module.calls.index("setup") < module.calls.index("register_signal_handlers")


@assumes("loops.py", "with 64-true the module is converted only after its weights are loaded")
def test_the_module_is_converted_late(tmp_path):
    path, kinds = checkpoint_after_an_epoch(tmp_path), []
    look = dict.fromkeys(("on_load_checkpoint", "on_fit_start"), lambda module: kinds.append(module.weight.dtype))
    fit(tmp_path, Journal(**look), path, precision="64-true")
    assert kinds == [torch.float32, torch.float64]
