"""Attention works out its launches once for each form of call."""

import torch

from lightning_det.kernels.attention import forms


def test_only_a_call_of_the_same_form_is_remembered():
    calls = []
    remembering = forms.OnceForEachForm(lambda tensor, option: calls.append(option) or len(calls))
    square = torch.ones(4, 4)
    others = [None, square[:2], square.T, square.int(), square.to("meta"), torch.ones(17)[1:].view(4, 4)]
    assert [remembering((tensor,), (0,)) for tensor in (square, *others)] == list(range(1, 8))
    assert remembering((square,), (1,)) == 8
    assert remembering((torch.zeros(4, 4),), (0,)) == 1


def test_varying_lengths_do_not_fill_the_memory(monkeypatch):
    monkeypatch.setattr(forms, "_REMEMBERED_FORMS", 3)
    length = forms.OnceForEachForm(len)
    assert [length((torch.ones(size),), ()) for size in range(10)] == list(range(10))
    assert len(length.results) <= 3
