"""The core saves, resumes and judges a run without any Trainer."""

import pytest
import torch

from lightning_det import DivergenceError
from lightning_det.core.phases import Phase, Phases, Point
from lightning_det.core.snapshots import Components
from tests.core.plain_host import PlainHost


def saved_at_3(folder, *, until, **options):
    host = PlainHost(folder, **options)
    host.run.begin()
    host.train(3)
    checkpoint = host.save()
    host.train(until)
    assert host.finish().status == "fresh"
    return host, checkpoint


@pytest.mark.parametrize(("until", "status"), [(6, "verified"), (3, "restored")])
def test_a_resume_is_compared_with_what_its_writer_did_next(tmp_path, until, status):
    whole, checkpoint = saved_at_3(tmp_path, until=until)
    (resumed := PlainHost(tmp_path)).resume(checkpoint)
    resumed.train(until)
    assert (resumed.finish().status, resumed.report.verified_steps) == (status, until - 3)
    assert all(map(torch.equal, whole.model.parameters(), resumed.model.parameters()))


def test_a_host_that_forgets_a_component_is_found_out(tmp_path):
    _, checkpoint = saved_at_3(tmp_path, until=6)
    (resumed := PlainHost(tmp_path, saves_generators=False)).resume(checkpoint)
    with pytest.raises(DivergenceError) as raised:
        resumed.train(6)
    resumed.run.close()
    assert (raised.value.step, raised.value.kind, raised.value.names) == (3, "rng", ["torch"])


def test_other_weights_are_found_before_the_first_step(tmp_path):
    _, checkpoint = saved_at_3(tmp_path, until=6)
    checkpoint["model"]["1.bias"] += 1
    with pytest.raises(DivergenceError) as raised:
        PlainHost(tmp_path).resume(checkpoint)
    assert (raised.value.check, raised.value.names) == ("restore", ["1.bias"])


class Notes:
    def __init__(self, phases, restored):
        self.phases, self.restored = phases, restored

    def state_dict(self):
        return self.phases.captured.phase

    def load_state_dict(self, state):
        self.restored.append(state)


def test_components_describe_the_given_point_and_come_back_in_their_order():
    components, restored = Components(phases := Phases()), []
    for name in ("first", "new", "last"):
        components.add(name, Notes(phases, restored))
    phases.enter(Phase.STEP)
    assert components.take(Point(Phase.EPOCH_END), ["last"]) == {"last": Phase.EPOCH_END}
    assert phases.captured.phase is Phase.STEP
    components.restore({"last": 2, "first": 1})
    assert restored == [1, 2]


def test_the_interrupted_part_is_finished_once():
    (phases := Phases()).resume_at(point := Point(Phase.BATCH_END))
    assert (phases.resuming(Phase.EPOCH_END), phases.resuming(Phase.BATCH_END)) == (None, point)
    assert (phases.take_resumed(), phases.take_resumed()) == (point, None)
