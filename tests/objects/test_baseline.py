"""A baseline knows lists and dicts by their address alone, which Python gives to a new one once the old is freed."""

from types import SimpleNamespace

import pytest

from lightning_det.objects.baseline import Baseline


@pytest.mark.parametrize(("contents", "is_followed"), [({"seen": 1}, True), ({}, False)])
def test_a_dict_at_a_known_address_elsewhere_is_followed_only_if_it_had_contents(contents, is_followed):
    holder = SimpleNamespace(first=dict(contents), second=None)
    baseline = Baseline({"": holder})
    assert id(holder.first) in baseline.known({"": holder})
    holder.second = holder.first
    holder.first = None
    assert (id(holder.second) in baseline.known({"": holder})) is is_followed


@pytest.mark.parametrize(("now", "is_followed"), [([0.25, 0.5], True), ([0.5], False)])
def test_a_list_in_another_attribute_is_followed_only_if_it_has_kept_an_item(now, is_followed):
    holder = SimpleNamespace(first=[0.25], second=None)
    baseline = Baseline({"": holder})
    holder.second = holder.first
    holder.second[:] = now  # nothing tells this from a new list at the same address
    holder.first = None
    assert (id(holder.second) in baseline.known({"": holder})) is is_followed
