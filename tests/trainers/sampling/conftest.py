from contextlib import ExitStack

import pytest

from tests.support import write_rows
from tests.trainers.sampling.served import plain_model, saved
from tests.trainers.sampling.stand_in import StandIn


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return saved(plain_model(), tmp_path_factory.mktemp("base"))


@pytest.fixture
def held_out(tmp_path):
    return f"data.eval_path={write_rows(tmp_path / 'held-out.jsonl', [{'prompt': 'Five'}, {'prompt': 'Six, then'}])}"


@pytest.fixture
def serve(base):
    """Starts a stand-in for vLLM."""
    with ExitStack() as servers:

        def start(path=base, **options):
            servers.callback((server := StandIn(path, **options)).stop)
            return server

        yield start
