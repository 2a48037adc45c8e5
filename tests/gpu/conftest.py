"""The GPU's settings, or on a CPU the stand-ins for its kernels."""

import pytest

from conf.schema import Config
from pipeline.job import _prepare_device
from tests.gpu.support import REHEARSED
from tests.trainers.scoring.test_captured import stand_in_for_a_gpu
from trainers.distributed.ranks import join_ranks
from trainers.kernels import head, linear, varlen
from trainers.models import builder
from trainers.scoring import loaded
from trainers.scoring.scorer_paths import ScorerSetup


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    """Make a CPU take the GPU's paths. What would be compiled runs as written, and is traced where that is tested."""
    if not REHEARSED:
        _prepare_device(Config(), join_ranks())
    else:
        stand_in_for_a_gpu(monkeypatch)
        monkeypatch.setattr(head, "row_multiple", lambda *_: 1)
        monkeypatch.setattr(loaded, "ScorerSetup", lambda scorer, config, on_gpu: ScorerSetup(scorer, config, True))


@pytest.fixture
def before_ampere(monkeypatch):
    """Take the paths of a T4, which has no bf16, no FlashAttention and no products into fp32."""
    for home in (linear, varlen, builder):
        monkeypatch.setattr(home, "is_ampere", lambda device: False)
