"""A Lightning release that the tests have not seen is named in a warning."""

import warnings

import pytest

from lightning_det import Deterministic
from lightning_det.trainer.internals import versions
from tests.support.namespace import pl
from tests.trainer.internals.assumptions import Journal, fit


def test_the_installed_release_is_listed_as_tested(tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*is untested")
        assert fit(tmp_path, Journal(), callbacks=[Deterministic()]).state.finished


def test_another_release_trains_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "TESTED", ("1.8", "1.9"))
    with pytest.warns(match=f"Lightning {pl.__version__} is untested; 1.8 and 1.9 are tested"):
        assert fit(tmp_path, Journal(), callbacks=[Deterministic()]).state.finished
