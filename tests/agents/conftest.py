import pytest

from tests.agents.given import write_caller


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    return write_caller(tmp_path_factory.mktemp("caller"))
