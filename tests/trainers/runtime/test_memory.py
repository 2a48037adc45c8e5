import os

import pytest
import torch

from trainers.runtime.memory import tuned_process

LOW, HIGH = (f"PYTORCH_MPS_{mark}_WATERMARK_RATIO" for mark in ("LOW", "HIGH"))


@pytest.mark.parametrize(("given", "low"), [({}, "1.0"), ({LOW: "0.5"}, "0.5"), ({HIGH: "0.7"}, None)])
def test_a_mac_frees_its_cache_at_the_recommended_memory_and_after_a_job(given, low, monkeypatch):
    emptied = []
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: emptied.append(True))
    monkeypatch.setattr("trainers.runtime.memory._set_malloc", lambda settings: None)
    with tuned_process():
        assert os.environ.get(LOW) == low
    assert emptied
