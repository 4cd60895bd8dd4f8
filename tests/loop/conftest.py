import warnings

import pytest

pytest.register_assert_rewrite("tests.loop.script", "tests.loop.frameworks")


@pytest.fixture(autouse=True)
def no_false_alarm():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "lightning_det")
        yield
