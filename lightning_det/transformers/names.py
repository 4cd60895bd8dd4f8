"""The private names of transformers and TRL that this host relies on. tests/transformers/test_stock.py checks each."""

from typing import TYPE_CHECKING

from lightning_det.core.messages import Messages

if TYPE_CHECKING:
    from transformers import Trainer

TESTED = ("5.17", "5.27")

OVERRIDDEN = (
    "_inner_training_loop",
    "_init_training_state",
    "_prepare_for_training",
    "_run_epoch",
    "_maybe_log_save_evaluate",
    "_evaluate",
    "_save_checkpoint",
    "_save_rng_state",
    "_load_rng_state",
    "_finalize_training",
)

# The Trainer saves these attributes itself, builds them anew, or only logs them. All others are the user's state.
BOOKKEEPING = (
    *("model", "model_wrapped", "deepspeed", "optimizer", "lr_scheduler", "accelerator", "gather_function"),
    *("callback_handler", "control", "is_in_train", "push_in_progress", "current_gradient_accumulation_steps"),
    *("current_flos", "_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_memory_tracker"),
    *("_eval_dataloaders", "_signature_columns", "_mixed_mesh_grads", "_initial_global_step"),
    *("evaluation_loop", "_get_output_dir"),  # these are overridden during some saves
)
# `save_pretrained` writes these into the model's configuration.
SET_BY_SAVING = ("dtype", "architectures")
# TRL switches checkpointing off and on around each generation, which puts new functions into the layers.
SET_BY_GENERATING = ("_gradient_checkpointing_func",)
# TRL's trainers gather what they log next in these.
TRL_BOOKKEEPING = ("_metrics", "_logs")


def check_version(trainer: "Trainer", messages: Messages) -> None:
    from transformers import __version__ as version

    tested = " and ".join(TESTED)
    if lacking := [name for name in OVERRIDDEN if not hasattr(trainer, name)]:
        raise RuntimeError(
            f"lightning_det cannot follow the Trainer of transformers {version}, which has no {lacking[0]}. "
            f"Install a tested version: {tested} are."
        )
    if ".".join(version.split(".")[:2]) not in TESTED:
        messages.warn(
            f"transformers {version} is untested; {tested} are tested. Resuming relies on the Trainer's loop, "
            "so try one resume before a long run, or install a tested version."
        )
