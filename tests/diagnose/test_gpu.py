"""`check` and `replay` on a GPU."""

import pytest

from tests.diagnose.scripts import record
from tests.diagnose.test_replay import NOTE, PLAIN, truth

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# cuSPARSE adds atomically even in PyTorch's deterministic mode.
SPARSE_PRODUCT = {
    "init": """
        edges = torch.sparse_coo_tensor(torch.randint(2000, (2, 500_000)), torch.randn(500_000), (2000, 2000))
        self.graph, self.nodes = edges.coalesce(), nn.Parameter(torch.randn(2000, 64))
    """,
    "forward": """
        mixed = torch.sparse.mm(self.graph.to(x.device), self.nodes)  # here
        x = x + mixed.sin().reshape(-1, 16).mean(0)
    """,
    "trainer": "accelerator='cuda', devices=1",
}


def test_without_the_kernels_the_line_of_a_sparse_product_is_named(check):
    checked = check("--no-kernels", **SPARSE_PRODUCT)
    assert checked.verdicts[:2] == (1, "different"), checked
    cause = checked.outcome["repeats"]["cause"]
    print(cause)
    assert cause["type"] == "operator" and "--no-kernels" in cause["remedy"], checked
    checked.assert_names_the_marked_line(cause["place"])
    assert cause["place"]["module"] == "block (Block)"


def test_with_the_kernels_the_same_script_passes(check):
    checked = check(**SPARSE_PRODUCT)
    assert checked.verdicts == (0, "same", "same"), checked


def test_a_poisoned_step_is_brought_back(replay):
    poison = """\
is_poisoned = (torch.arange(4, device=self.device) == 2) & (self.global_step == 7)
root = (1 - 2 * is_poisoned.float()).sqrt()  # here
loss = loss * root.mean() + ("--changed" in sys.argv)"""
    record(**PLAIN | {"step": poison + NOTE, "trainer": PLAIN["trainer"] + ", accelerator='cuda', devices=1"})
    replayed = replay(7)
    outcome, (samples, _) = replayed.outcome, truth(7)
    assert (replayed.status, outcome["verified_steps"], outcome["samples"][0]) == (0, 4, samples[:4]), replayed
    assert (outcome["non_finite"]["operator"], outcome["non_finite"]["samples"]) == ("aten::sqrt", samples[2:3])
    replayed.assert_names_the_marked_line(outcome["non_finite"]["place"])
    assert replay(7, arguments=["--changed"]).outcome["difference"]["step"] == 4
