import os

import pytest

from tests.pipeline.trackers.reading import client


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """One SQLite store for all tests, as making one takes seconds."""
    return tmp_path_factory.mktemp("a store")


@pytest.fixture
def mlflow(monkeypatch, store, request):
    """The library, with no store named and an experiment for this test alone."""
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    monkeypatch.chdir(store)
    import mlflow

    client(mlflow)  # makes the store, which on a busy machine can take longer than a run waits for it
    return mlflow
