import pickle
import weakref

import pytest
import torch

from lightning_det.hashing import Hasher, fingerprint
from lightning_det.hashing.layout import Likeness
from tests.hashing.samples import by_definition


def test_mixed_lists_keep_their_order(device):
    sparse = torch.eye(3).to_sparse()
    values = [2**64 - 1, torch.ones(3, device=device), sparse.to(device), torch.ones(2), torch.ones(0, device=device)]
    expected = [2**64 - 1, by_definition(values[1]), fingerprint(sparse), *map(by_definition, values[3:])]
    hasher = Hasher()
    pending = hasher.submit(values)
    assert pending.result() == pending.result() == expected
    assert pending.ready()
    assert hasher.submit([7, *values[1:]]).result() == [7, *expected[1:]]
    assert hasher.submit([]).result() == []


@pytest.mark.parametrize("counts", [[3.0, 3.0], [3.0, 3.0, 4.0], [0.0, -0.0], [3.0, float("nan")]])
def test_step_counts_beside_other_tensors(device, counts):
    hasher = Hasher()
    others = [torch.ones(2, device=device)] if device == "cuda" else []
    tensors = [*(torch.tensor(2.0) for _ in counts), *others]
    assert hasher.submit(tensors).result() == list(map(by_definition, tensors))
    for tensor, count in zip(tensors, counts, strict=False):
        tensor.fill_(count)
    assert hasher.submit(tensors).result() == list(map(by_definition, tensors))


def test_digests_are_of_the_values_at_submission(device):
    hasher, tensor = Hasher(), torch.zeros(100_000, device=device)
    in_flight = [hasher.submit([tensor.add_(1)]) for _ in range(8)]
    expected = [[by_definition(torch.full((100_000,), step + 1.0))] for step in range(8)]
    assert [pending.result() for pending in in_flight] == expected


class Subclass(torch.Tensor):
    pass


CHANGES = {
    "reallocated": lambda tensor: tensor + 1,
    "realigned": lambda tensor: tensor.new_ones(17)[1:].view(4, 4),
    "reshaped": lambda tensor: tensor.view(2, 8),
    "shortened": lambda tensor: tensor[:2],
    "transposed": lambda tensor: tensor.t(),
    "reinterpreted": lambda tensor: tensor.view(torch.int64),
    "conjugated": lambda tensor: tensor.conj(),
    "negated": torch._neg_view,
    "sparse": lambda tensor: tensor.to_sparse(),
    "subclassed": lambda tensor: (tensor + 1).as_subclass(Subclass),
    "a digest": lambda tensor: 7,
    "moved": lambda tensor: tensor.cpu() + 1,
    "freed": lambda tensor: (tensor.untyped_storage().resize_(0), tensor)[1],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_reused_hasher_notices_a_changed_tensor(device, change):
    hasher, tensor = Hasher(), torch.arange(16.0, device=device).view(4, 4) * (1 + 1j)
    tensor = tensor.repeat(2, 1)[4:]  # With an offset, its address is not null once it is freed.
    before = hasher.submit([tensor]).result()
    changed = CHANGES[change](tensor)
    after, fresh = hasher.submit([changed]).result(), Hasher().submit([changed]).result()
    assert after == fresh != before


def test_tensors_may_move_while_earlier_steps_are_in_flight(device):
    def gradients(step):
        values = torch.arange(24.0, device=device).view(4, 6) + step
        return [values, values.t(), values + 1, values[1, 1], values[:, ::2]]

    hasher, steps = Hasher(), [gradients(step) for step in range(4)]
    in_flight = [hasher.submit([5, *tensors]) for tensors in steps]
    assert [pending.result() for pending in in_flight] == [[5, *map(by_definition, tensors)] for tensors in steps]


def test_no_tensor_is_kept_alive(device):
    hasher, tensors = Hasher(), [torch.ones(3, device=device), torch.eye(3, device=device).to_sparse()]
    references = [weakref.ref(tensor) for tensor in tensors]
    pending = hasher.submit(tensors)
    assert all(reference() is not None for reference in references)
    del tensors
    assert all(reference() is None for reference in references)
    assert len(pending.result()) == 2


def test_a_used_hasher_can_be_pickled(device):
    hasher, tensor = Hasher(), torch.ones(3, device=device)
    assert hasher.submit([tensor]).result() == pickle.loads(pickle.dumps(hasher)).submit([tensor]).result()


def test_a_nest_is_refused_with_the_way_out():
    with pytest.raises(TypeError, match=r"not dict\. Pass leaves"):
        Hasher().submit([{}])


@pytest.mark.parametrize(
    "change", [name for name in CHANGES if name not in ("reallocated", "realigned", "moved", "freed")]
)
def test_likeness_ends_with_any_change_of_layout(change):
    tensor, other = torch.ones(4, 4, dtype=torch.complex64), torch.ones(3)
    likeness = Likeness([other, tensor])
    assert likeness.holds_for([other.clone().requires_grad_(), tensor + 1])
    assert not likeness.holds_for([other, CHANGES[change](tensor)])


def test_likeness_allows_a_repeated_tensor_and_notices_a_change_in_place():
    tensor = torch.ones(2, 2)
    likeness = Likeness([tensor, tensor])
    assert likeness.holds_for([tensor, tensor])
    tensor.data = tensor.data.t()
    assert not likeness.holds_for([tensor, tensor])
