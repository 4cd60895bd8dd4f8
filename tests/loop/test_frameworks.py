"""Killed with SIGKILL and resumed, under each library, in one process and on three ranks."""

import pytest
import torch

from lightning_det import DeterministicLoop
from tests.loop import frameworks
from tests.loop.frameworks import assert_survives_a_kill

slow = pytest.mark.slow
KINDS = ["Plain", "WithFabric", "WithAccelerate", "WithDCP", "DispatchesAStream"]
CASES = [
    *[(name, 1) for name in KINDS[:4]],
    pytest.param("DispatchesAStream", 1, marks=slow),
    ("PassesTheInnerModel", 3),
    *[pytest.param(name, 3, marks=slow) for name in KINDS],
]


@pytest.mark.parametrize(("name", "ranks"), CASES)
def test_survives_a_kill_and_shares_the_samples_out(tmp_path, name, ranks):
    journals, weights = zip(*assert_survives_a_kill(getattr(frameworks, name), tmp_path, ranks), strict=True)
    epochs = [
        [int(row[0]) for journal in journals for step, batch in journal if step in steps for row in batch[:2]]
        for steps in (range(4), range(4, 8), range(8, 12))
    ]
    samples = 22 if (name, ranks) == ("DispatchesAStream", 3) else 8 * ranks
    assert [set(epoch) for epoch in epochs] == [set(range(samples))] * 3 and epochs[0] != epochs[1] != epochs[2]
    # The first tensor is a parameter, and the fifth a running mean.
    assert len({str(own[0]) for own in weights}) == 1 and len({str(own[4]) for own in weights}) == ranks


def test_the_state_holds_no_sample_of_a_dispatched_stream(tmp_path):
    from accelerate.data_loader import prepare_data_loader

    class Secrets(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.full((6, 1), 1234.5))

    def saved(value):
        torch.save(value, tmp_path / "state.pt")
        return (tmp_path / "state.pt").read_bytes()

    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    loader = prepare_data_loader(torch.utils.data.DataLoader(Secrets(), 2), torch.device("cpu"), put_on_device=True)
    with DeterministicLoop(model, torch.optim.SGD(model.parameters()), ledger_dir=tmp_path) as loop:
        for batch in loop.batches(loader):
            secret = batch[0].numpy().tobytes()
            assert secret in saved(batch) and secret not in saved(loop.state_dict())
