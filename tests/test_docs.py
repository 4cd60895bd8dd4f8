"""The manual's code runs, and prints what it says."""

import re

import pytest
import torch

from lightning_det import DeterministicLoop
from tests.support.processes import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


def after(diff):
    return [line[2:] for line in diff.splitlines() if not line.startswith("-")]


@pytest.mark.parametrize("page", ["README.md", "docs/reference.md", "docs/loops.md"])
def test_the_program_prints_its_comment(program, page):
    [code] = blocks(page, "python")
    assert code.rpartition("  # ")[2].strip() in program(code, whole=True).splitlines()


def test_the_diff_gives_a_trainer_with_the_callback(program):
    lines = after(blocks("README.md", "diff")[0])
    code = ["from lightning.pytorch import Trainer, seed_everything", *lines, "print(trainer.callbacks[0].report)"]
    assert "status='fresh'" in program("\n".join(code), whole=True)


def test_the_other_diff_gives_a_loop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, seen = torch.nn.Linear(1, 1), []
    names = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "loader": [1, 2], "checkpoint": None}
    names |= {"DeterministicLoop": DeterministicLoop, "train_on": seen.append}
    torch.manual_seed(0)
    exec("\n".join(after(blocks("README.md", "diff")[1])), names)
    assert (seen, names["loop"].step) == ([1, 2] * 10, 20)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], target
