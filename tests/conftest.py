import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=50,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    monkeypatch.delenv("PREFTUNE_DATA_ROOT", raising=False)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


@pytest.fixture(scope="session")
def shared():
    """The folder of recorded cases and public data samples."""
    if not (folder := os.environ.get("PREFTUNE_TEST_DATA")):
        pytest.skip("PREFTUNE_TEST_DATA does not name the folder of recorded cases and data samples")
    return Path(folder).resolve()
