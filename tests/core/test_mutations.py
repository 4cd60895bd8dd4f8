"""Each piece of saved state is dropped, or swapped for a stale one, in a run that needs it. None may be verified."""

import shutil

import pytest
import torch
from torch.nn.utils import prune
from torchmetrics import SumMetric

from lightning_det import DivergenceError
from lightning_det.core.components import Components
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
    **dict.fromkeys(["position", "data", "generators", "user_state", "tracked", "aliases", "modes"], "batch end"),
    **dict.fromkeys(["gradients", "metrics", "logged", "tensors", "digests", "batch_end"], "batch end"),
    **{"generators_before_batch": "batch start", "rewind": "validation", "pruning": "pruned"},
}
# No resume begins without these, so they lose their contents instead.
EMPTIED = {
    "position": lambda state: state["pending"].clear(),
    "logged": lambda state: state.update(train={}, published={}),
    "tensors": dict.clear,
}
LIGHTNINGS = ["state_dict", "optimizer_states", "lr_schedulers", "callbacks"]
NOT_NEEDED_BY_ONE_RANKS_TRAINING = {
    "validated": "the step that loggers are given in a validation",
    "validation_logging": "which hook a logged value belongs to",
    "checkpointers": "whether a checkpoint is written once more",
    "validation_generators": "the draws of later validations",
    "compiled_shapes": "a compiled model",
    "seeding": "the keys of later fits",
    "dtensor": "several GPUs",
    "order": "layers in another order",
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


def resume(piece, whole_of, tmp_path, edit=lambda saved: None):
    """The prepared resume of the run that needs the piece, from an edited copy of its checkpoint."""
    recipe, at, _ = RUNS[name := OURS.get(piece, "batch end")]
    whole = whole_of(name)
    source = edit_checkpoint(shutil.copy(whole.checkpoints[at], tmp_path), edit)
    return prepare(whole.folder.parent, recipe, tmp_path.name, source)


def assert_diverges(run):
    with pytest.raises(DivergenceError):
        run.fit()
    assert run.report.status == "diverged"


def drop_on_restore(piece, monkeypatch):
    """Gives the list that receives the state instead. A checkpoint without it would be refused before any restore."""
    dropped = []
    add = Components.add

    def add_one_that_forgets(components, name, component, **options):
        if name == piece:
            component.load_state_dict = dropped.append
        if name == piece == "user_state":
            component.restore_again = dropped.append
        add(components, name, component, **options)

    monkeypatch.setattr(Components, "add", add_one_that_forgets)
    return dropped


@pytest.mark.parametrize("piece", [piece for piece in OURS if piece not in (*EMPTIED, "digests")])
def test_a_dropped_piece_is_found(tmp_path, monkeypatch, whole_of, piece):
    run = resume(piece, whole_of, tmp_path)
    dropped = drop_on_restore(piece, monkeypatch)
    assert_diverges(run)
    assert dropped


@pytest.mark.parametrize("piece", EMPTIED)
def test_an_emptied_piece_is_found(tmp_path, whole_of, piece):
    assert_diverges(resume(piece, whole_of, tmp_path, lambda saved: EMPTIED[piece](holder_of(piece, saved)[piece])))


@pytest.mark.parametrize("piece", [*OURS, *LIGHTNINGS])
def test_a_stale_piece_is_found(tmp_path, whole_of, piece):
    _, _, stale_at = RUNS[name := OURS.get(piece, "batch end")]
    stale = torch.load(whole_of(name).checkpoints[stale_at], weights_only=True)

    def swap(saved):
        holder_of(piece, saved)[piece] = holder_of(piece, stale)[piece]

    assert_diverges(resume(piece, whole_of, tmp_path, swap))


@pytest.mark.parametrize("piece", ["gradients", "digests"])
def test_a_checkpoint_that_lacks_a_piece_is_refused(tmp_path, whole_of, piece):
    run = resume(piece, whole_of, tmp_path, lambda saved: holder_of(piece, saved).pop(piece))
    with pytest.raises(RuntimeError, match=f"is damaged: its 'lightning_det' entry lacks {piece}"):
        run.fit()


def test_every_piece_is_accounted_for(whole_of):
    saved = torch.load(whole_of("batch end").checkpoints[6], weights_only=True)
    assert holder_of("position", saved).keys() == OURS.keys() | NOT_NEEDED_BY_ONE_RANKS_TRAINING.keys()
