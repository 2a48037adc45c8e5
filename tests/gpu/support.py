"""What the GPU tests share."""

import os

import pytest
import torch

from data.batching.batches import packed_batch
from tests.trainers.architectures import build
from tests.trainers.fast_paths import ATTENTION_AND_HEAD, FUSED_LAYERS, install
from tests.trainers.scoring.test_scoring import gradients, plain_scores
from trainers.scoring.fast_paths import speed_up_layers
from trainers.scoring.probe import choose_packing
from trainers.scoring.scorer import Scorer

GPU = torch.device("cuda" if torch.cuda.is_available() else "cpu")
REHEARSED = GPU.type == "cpu"
needs_gpu = pytest.mark.skipif(REHEARSED and not os.environ.get("PREFTUNE_REHEARSAL"), reason="needs a GPU")
not_rehearsed = pytest.mark.skipif(REHEARSED, reason="needs a GPU")


def our_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "preftune"]


def fast(family, precision=torch.bfloat16, model=None):
    speed_up_layers(model := (model or build(family)).to(GPU), GPU, precision)
    choose_packing(scorer := Scorer(model, precision), "packed", 64)
    install(scorer, *FUSED_LAYERS, *ATTENTION_AND_HEAD)
    return scorer


def scores_and_gradient(model, scores):
    scores = scores.cpu()
    return scores.detach(), torch.cat([part.flatten().cpu() for part in gradients(model, scores)])


def relative_errors(scorer, plain, rows):
    """Of the scores and of the gradient, against a plain pass in fp32 on the CPU."""
    ours = scores_and_gradient(scorer.model, scorer(packed_batch(rows).to(GPU)))
    theirs = scores_and_gradient(plain, plain_scores(plain, rows))
    return [((a - b).norm() / b.norm()).item() for a, b in zip(ours, theirs, strict=True)]


def assert_same_curves(ours, plain, rel):
    for name in ("train/loss", "train/grad_norm"):
        assert ours.curve(name) == pytest.approx(plain.curve(name), rel=rel)
