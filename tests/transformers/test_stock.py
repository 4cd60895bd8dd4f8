"""What lightning_det/transformers takes for granted, checked against transformers alone."""

import inspect
from contextlib import ExitStack
from pathlib import Path

import pytest
import transformers

from lightning_det.objects.shadowing import overriding
from lightning_det.transformers import folders, names
from tests.transformers.jobs import Plan, build
from tests.transformers.programs import masked

pytestmark = pytest.mark.libraries

# The leading parameters of each method that the host overrides or calls.
PARAMETERS = {
    "_inner_training_loop": "",
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_run_epoch": "model epoch train_dataloader",
    "_maybe_log_save_evaluate": "",
    "_evaluate": "",
    "_save_checkpoint": "model trial",
    "_save_rng_state": "output_dir",
    "_load_rng_state": "",
    "_finalize_training": "",
    "_get_output_dir": "trial",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_optimizer_and_scheduler": "checkpoint",
    "save_model": "output_dir",
    "get_batch_samples": "epoch_iterator",
    "training_step": "model inputs",
    "evaluation_loop": "dataloader",
}
CALLED = {"_get_output_dir", "_load_from_checkpoint", "_load_optimizer_and_scheduler"}  # and not overridden


def changed(what):
    return f"In transformers {transformers.__version__}, {what} has changed. lightning_det/transformers relies on it."


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """A resume from step 1 with one step left, and the calls that it made."""
    folder = tmp_path_factory.mktemp("stock")
    arguments = {"max_steps": 2, "save_steps": 1, "eval_steps": 1, "gradient_accumulation_steps": 2}
    build(Plan(masked, folder, arguments)).train()
    trainer = build(Plan(masked, folder, arguments))
    calls = []

    def noting(stock, *arguments, **options):
        calls.append((stock.__name__, options))
        return stock(*arguments, **options)

    with ExitStack() as stack:
        stack.enter_context(overriding(trainer, **dict.fromkeys(PARAMETERS.keys() - CALLED, noting)))
        stack.enter_context(overriding(trainer.accelerator, backward=noting))
        hooks = ("on_train_begin", "on_epoch_begin", "on_step_end", "on_save", "on_epoch_end")
        stack.enter_context(overriding(trainer.callback_handler, **dict.fromkeys(hooks, noting)))
        trainer.train(resume_from_checkpoint=str(folder / "checkpoint-1"))
    return trainer, calls


def test_each_method_has_its_parameters():
    assert PARAMETERS.keys() >= set(names.OVERRIDDEN)
    for name, expected in PARAMETERS.items():
        method = getattr(transformers.Trainer, name, None)
        found = list(inspect.signature(method).parameters)[1:] if method else None
        assert method and found[: len(expected.split())] == expected.split(), changed(f"Trainer.{name}")


def test_the_methods_are_called_in_this_order(resumed):
    expected = """
        _inner_training_loop _init_training_state _prepare_for_training on_train_begin on_epoch_begin _run_epoch
        get_batch_samples _load_rng_state training_step backward training_step backward on_step_end
        _maybe_log_save_evaluate _evaluate evaluation_loop _save_checkpoint save_model _save_rng_state on_save
        on_epoch_end _maybe_log_save_evaluate _finalize_training
    """
    assert [name for name, _ in resumed[1]] == expected.split(), changed("the order of the loop")


def test_an_epoch_is_given_its_start_in_batches_and_by_name(resumed):
    given = dict(resumed[1])["_run_epoch"]
    assert (given.get("epoch"), given.get("steps_trained_in_current_epoch")) == (0, 2), changed("_run_epoch")


def test_the_attributes_exist(resumed):
    for name in ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_train_batch_size"):
        assert hasattr(resumed[0], name), changed(f"Trainer.{name}")
    loader = resumed[0].callback_handler.train_dataloader
    assert "base_dataloader" in vars(loader) and loader.end_of_dataloader is False, changed("Accelerate's loader")


def test_the_state_file_is_written_last(resumed):
    files = list(Path(resumed[0].args.output_dir, "checkpoint-2").iterdir())
    state = next(path for path in files if path.name == folders.STATE_FILE)
    assert state.stat().st_mtime_ns == max(path.stat().st_mtime_ns for path in files), changed("the order of a save")


def test_names_with_an_underscore_are_not_pushed():
    for method in (transformers.Trainer.push_to_hub, transformers.Trainer._push_from_checkpoint):
        assert 'ignore_patterns=["_*", ' in inspect.getsource(method), changed(f"what {method.__name__} leaves out")
