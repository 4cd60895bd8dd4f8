"""The callback and the strategies work in either of Lightning's namespaces, whichever is imported first."""

import pytest

NAMESPACES = ["pytorch_lightning", "lightning.pytorch"]
PACKAGE = "from lightning_det import Deterministic"
USE = """
import importlib, torch

def model_in(pl):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))
        def training_step(self, batch):
            return (self.weight * batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.ones(2))
    return Model

def use(namespace, callback):
    pl = importlib.import_module(namespace)
    assert isinstance(callback, pl.Callback)
    strategy = pl.Trainer(accelerator="cpu", strategy="det_ddp", logger=False).strategy
    assert isinstance(strategy, pl.strategies.DDPStrategy) and type(strategy).__name__ == "DeterministicDDPStrategy"
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=[callback])
    trainer.fit(model_in(pl)())
    trainer.save_checkpoint("run.ckpt")
    print("lightning_det" in torch.load("run.ckpt"), callback.report.status)
"""
WORKS = "True fresh"


@pytest.mark.parametrize("namespace", NAMESPACES)
@pytest.mark.parametrize(
    "imports",
    [
        "import {namespace}; {package}",
        "{package}; early = Deterministic(); import {namespace}",
        "import lightning_det.strategies.{top}; {package}",
    ],
    ids=["Lightning first", "callback first", "strategies first"],
)
def test_either_order_works(program, namespace, imports):
    code = imports.format(namespace=namespace, package=PACKAGE, top=namespace.partition(".")[0])
    assert program(code, USE, f"use({namespace!r}, globals().get('early') or Deterministic())") == WORKS


def test_without_the_package_the_strategy_is_unknown(program):
    assert "det_ddp" in program("import pytorch_lightning as pl; pl.Trainer(strategy='det_ddp')", succeeds=False)


@pytest.mark.parametrize("order", [NAMESPACES, NAMESPACES[::-1]], ids=lambda order: order[0])
def test_one_callback_serves_both(program, order):
    uses = [f"use({namespace!r}, callback)" for namespace in (*order, order[0])]
    assert program(PACKAGE, USE, "callback = Deterministic()", *uses) == WORKS


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_lightning_cli_builds_both(program, namespace):
    run = f"""
        import lightning_det, {namespace} as pl
        from {namespace}.cli import LightningCLI
        arguments = ["--trainer.callbacks+=lightning_det.Deterministic", "--trainer.callbacks.every_n_steps=2"]
        arguments += ["--trainer.strategy=det_ddp", "--trainer.accelerator=cpu"]
        cli = LightningCLI(model_in(pl), args=arguments, run=False)
        assert type(cli.trainer.callbacks[0]) is lightning_det.Deterministic
        assert "every_n_steps: 2" in cli.parser.dump(cli.config)
        print(type(cli.trainer.strategy).__name__)
    """
    assert program(USE, run) == "DeterministicDDPStrategy"


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_a_spawned_rank_unpickles_the_callback_before_lightning(program, namespace):
    dump = f"""
        import pickle, {namespace} as pl
        trainer = pl.Trainer(accelerator="cpu", strategy="det_ddp_spawn", logger=False)
        with open("sent", "wb") as file:
            pickle.dump((Deterministic(), trainer), file)
    """
    load = f"""
        import pickle
        with open("sent", "rb") as file:
            callback, trainer = pickle.load(file)
        assert type(trainer.strategy).__name__ == "DeterministicDDPStrategy"
        use({namespace!r}, callback)
    """
    program(PACKAGE, dump)
    assert program(USE, load) == WORKS


def test_a_users_lightning_file_is_never_imported(program, tmp_path):
    (tmp_path / "lightning.py").write_text("raise SystemError('a flash in the sky')")
    assert program(PACKAGE, USE, "use('pytorch_lightning', Deterministic())") == WORKS
    assert "a flash in the sky" in program("import lightning", succeeds=False)


def test_a_users_lightning_file_may_be_imported(program, tmp_path):
    (tmp_path / "lightning.py").write_text("from pytorch_lightning import LightningModule")
    assert program("import lightning", PACKAGE, USE, "use('pytorch_lightning', Deterministic())") == WORKS


# As the tracing agents that are built on wrapt do it.
ANOTHER_HOOK = """
import importlib.util, sys

class Finder:
    busy = False
    def find_spec(self, name, path, target=None):
        if name == "pytorch_lightning" and not self.busy:
            self.busy = True
            return importlib.util.find_spec(name)

class FinderOfTheOldKind:
    def find_module(self, name, path): ...

sys.meta_path[:0] = [Finder(), FinderOfTheOldKind()]
"""


@pytest.mark.parametrize(
    "imports",
    [[ANOTHER_HOOK, PACKAGE], [PACKAGE, "import importlib, pytorch_lightning; importlib.reload(pytorch_lightning)"]],
    ids=["other import hooks", "reload"],
)
def test_a_namespace_may_be_found_twice(program, imports):
    assert program(*imports, USE, "use('pytorch_lightning', Deterministic())") == WORKS
