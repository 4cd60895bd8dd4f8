"""Each piece of saved state is dropped, or swapped for a stale one, in a run that needs it. None may be verified."""

import shutil
from functools import partial

import pytest
import torch
from torch.nn.utils import prune
from torchmetrics import SumMetric

from lightning_det import DivergenceError
from tests.support.data import validation
from tests.support.faults import edit_checkpoint
from tests.support.model import Model
from tests.support.namespace import pl
from tests.support.runs import Recipe, SaveIn, prepare, train

pytestmark = pytest.mark.filterwarnings("ignore:lightning_det")


class NeedsEverything(Model):
    def __init__(self):
        super().__init__()
        self.calls, self.scale, self.seen_sum = 0, 1.0, SumMetric()
        for name in ("count", "alias", "last_output"):
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("unlisted", torch.zeros(()), persistent=False)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_epoch_start(self):
        self.scale = 1.0 + self.current_epoch
        if self.current_epoch == 1:
            self.alias = self.count
            self.norm.eval()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch + torch.rand(())

    def loss(self, batch):
        self.calls += 1
        self.count += 1
        self.unlisted += 1
        self.seen_sum.update(batch.mean())
        logged = self.trainer.callback_metrics.get("loss_epoch", 0)
        own = self.calls + self.scale + self.alias + self.unlisted + self.seen_sum.compute() + self.last_output
        return super().loss(batch) * (own + logged + self.trainer.callbacks[0].validated).cos()

    def validation_step(self, batch):
        pass

    def on_train_batch_end(self, outputs, *arguments):
        self.last_output = outputs["loss"].clone()


class Pruned(Model):
    def on_train_epoch_start(self):
        prune.l1_unstructured(self.first, "weight", 0.2)

    def on_save_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"]
        weights["first.weight"] = weights.pop("first.weight_orig") * weights.pop("first.weight_mask")


class CountsValidations(pl.Callback):
    validated = 0

    def on_validation_start(self, trainer, module):
        self.validated += 1

    def state_dict(self):
        return {"validated": self.validated}

    def load_state_dict(self, state):
        self.validated = state["validated"]


def needing_everything(hook):
    trainer = {"accumulate_grad_batches": 2, "num_sanity_val_steps": 0}
    callbacks = lambda: [CountsValidations(), SaveIn(hook)]  # noqa: E731
    return Recipe(
        NeedsEverything, val=validation, callbacks=callbacks, save=None, trainer=trainer, options={"track": ["calls"]}
    )


# The recipe, the checkpoint to resume from, and the one that has the stale pieces.
RUNS = {
    "batch end": (needing_everything("on_train_batch_end"), 6, 1),
    "batch start": (needing_everything("on_train_batch_start"), 6, 1),
    "validation": (needing_everything("on_validation_batch_end"), 2, 0),
    "pruned": (Recipe(Pruned), 6, 1),
}
OURS = {
    **dict.fromkeys(["position", "data", "generators", "attributes", "tracked", "aliases", "modes"], "batch end"),
    **dict.fromkeys(["gradients", "metrics", "logged", "tensors", "digests", "batch_end"], "batch end"),
    **{"generators_before_batch": "batch start", "rewind": "validation", "pruning": "pruned"},
}
LIGHTNINGS = ["state_dict", "optimizer_states", "lr_schedulers", "callbacks"]
NOT_NEEDED_BY_ONE_RANKS_TRAINING = {
    "validated": "the step that loggers are given in a validation",
    "validation_logging": "which hook a logged value belongs to",
    "checkpointers": "whether a checkpoint is written once more",
    "unsaved": "advice",
    "seeding": "the keys of later fits",
    "ddp": "several ranks",
    "deepspeed": "DeepSpeed's engine",
    "dtensor": "several GPUs",
    "optimizer_keys": "a sharded checkpoint",
}


@pytest.fixture(scope="module")
def wholes():
    return {}


@pytest.fixture
def whole_of(wholes, tmp_path_factory):
    def whole(name):
        if name not in wholes:
            recipe, at, _ = RUNS[name]
            run = train(root := tmp_path_factory.mktemp("whole"), recipe)
            control = train(root, recipe, "control", run.checkpoints[at])
            assert (control.report.status, control.weights) == ("verified", run.weights)
            wholes[name] = run
        return wholes[name]

    return whole


def holder_of(piece, saved):
    return saved if piece in LIGHTNINGS else saved["lightning_det"]["ranks"][0]["now"]


def mutate(piece, stale, saved):
    if stale:
        holder_of(piece, saved)[piece] = holder_of(piece, torch.load(stale, weights_only=True))[piece]
    else:
        del holder_of(piece, saved)[piece]


@pytest.mark.parametrize(
    ("piece", "mutation"),
    [*((piece, "dropped") for piece in OURS), *((piece, "stale") for piece in [*OURS, *LIGHTNINGS])],
)
def test_no_mutation_is_verified(tmp_path, whole_of, piece, mutation):
    recipe, at, stale_at = RUNS[name := OURS.get(piece, "batch end")]
    whole = whole_of(name)
    stale = whole.checkpoints[stale_at] if mutation == "stale" else None
    source = edit_checkpoint(shutil.copy(whole.checkpoints[at], tmp_path), partial(mutate, piece, stale))
    run = prepare(whole.folder.parent, recipe, tmp_path.name, source)
    with pytest.raises(RuntimeError) as caught:
        run.fit()
    assert isinstance(caught.value, DivergenceError) or f"is damaged: its 'lightning_det' entry lacks {piece}" in str(
        caught.value
    )
    assert run.report.status != "verified"


def test_every_piece_is_accounted_for(whole_of):
    saved = torch.load(whole_of("batch end").checkpoints[6], weights_only=True)
    assert holder_of("position", saved).keys() == OURS.keys() | NOT_NEEDED_BY_ONE_RANKS_TRAINING.keys()
