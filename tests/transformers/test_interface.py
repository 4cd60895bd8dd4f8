import inspect
import sys

import pytest
import transformers

import lightning_det
from lightning_det import Deterministic, attach
from tests.support.namespace import pl
from tests.support.processes import python
from tests.transformers.jobs import Plan, build
from tests.transformers.programs import masked

pytestmark = pytest.mark.libraries


@pytest.fixture
def trainer(tmp_path):
    return build(Plan(masked, tmp_path, {"max_steps": 2}))


def test_attach_takes_the_callbacks_options():
    def options(function):
        parameters = inspect.signature(function).parameters.values()
        return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}

    assert options(attach) == options(Deterministic.__init__)


def test_the_callback_names_attach(trainer):
    with pytest.raises(TypeError, match=r"lightning_det\.attach\(trainer\)"):
        transformers.Trainer(trainer.model, trainer.args, eval_dataset=[], callbacks=[Deterministic()])
    trainer.add_callback(Deterministic())
    with pytest.raises(TypeError, match=r"lightning_det\.attach\(trainer\)"):
        trainer.train()


def test_wrong_arguments_are_refused(trainer):
    with pytest.raises(TypeError, match=r"callbacks=\[Deterministic\(\)\]"):
        attach(pl.Trainer(logger=False))
    with pytest.raises(ValueError, match="on_divergence"):
        attach(trainer, on_divergence="maybe")
    attach(trainer)
    with pytest.raises(ValueError, match="attached already"):
        attach(trainer)


def test_another_version_gets_a_warning(trainer, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "9.1.0")
    with pytest.warns(UserWarning, match="transformers 9.1.0 is untested"):
        attach(trainer)


def test_a_trainer_that_lacks_a_method_is_refused(trainer, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_run_epoch")
    with pytest.raises(RuntimeError, match="has no _run_epoch"):
        attach(trainer)


def test_a_loop_of_the_subclasses_own_ends_with_a_warning(trainer):
    trainer._inner_training_loop = lambda *_, **__: "its output"
    attach(trainer)
    with pytest.warns(UserWarning, match="nothing was saved or compared"):
        assert trainer.train() == "its output"


def test_train_leaves_no_override_behind_and_can_be_called_again(trainer):
    det = lightning_det.attach(trainer)
    trainer.train()
    holders = (trainer, trainer.accelerator, trainer.callback_handler)
    assert [name for each in holders for name in vars(each) if callable(getattr(type(each), name, None))] == ["train"]
    trainer.args.max_steps = 4
    trainer.train(resume_from_checkpoint=True)
    assert (trainer.state.global_step, det.report.status) == (4, "restored")


def test_the_host_imports_no_lightning(tmp_path):
    script = f"""
import sys
import lightning_det
from tests.transformers.programs import masked
trainer = masked({{"output_dir": {str(tmp_path)!r}, "max_steps": 1, "report_to": []}})
lightning_det.attach(trainer)
trainer.train()
assert not sys.modules.keys() & {{"lightning", "pytorch_lightning", "lightning_fabric"}}
"""
    python("-c", script)
    assert (tmp_path / "checkpoint-1/lightning_det.pt").exists()
