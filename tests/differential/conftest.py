import pytest

from tests.differential.launcher import Launcher


@pytest.fixture(scope="package")
def launcher():
    with Launcher() as launcher:
        yield launcher
