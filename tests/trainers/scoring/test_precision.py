"""bf16 never rounds logits, and a model that it does not suit is noticed."""

import numpy as np
import pytest
import torch

from conf.schema import Sampling
from data.batching.batches import make_batch
from data.examples import Example, Response
from tests.support import plain_log_prob
from tests.tiny import saved, tiny_model
from tests.trainers.architectures import VOCABULARY, build
from tests.trainers.models.test_published import held_out
from trainers.models import precision as precisions
from trainers.sampling.engine import SamplingEngine
from trainers.scoring import loaded
from trainers.scoring.probe import choose_packing, proves_scores
from trainers.scoring.scorer import Scorer

PROMPT, COMPLETION = [5, 6, 7], list(range(20, 40))


def with_large_logits():
    """All its logits are near 1,000, where bf16 has steps of 4. No probability changes by that."""
    model = build("phi")
    model.lm_head.bias.data += 1000
    return model


@pytest.mark.parametrize("layout", ["packed", "padded", "with the model's own head"])
def test_large_logits_keep_their_differences_in_scoring_and_in_sampling(layout):
    scorer, plain = Scorer(with_large_logits(), torch.bfloat16), build("phi")
    if layout in ("packed", "padded"):
        choose_packing(scorer, layout, 64)
    score = scorer(make_batch([Example(PROMPT, [Response(COMPLETION)])], scorer.packed))
    assert score.item() == pytest.approx(plain_log_prob(plain, PROMPT, COMPLETION).item(), abs=0.3)
    sampler = SamplingEngine(scorer, Sampling(max_new_tokens=1, temperature=0), [2], VOCABULARY)
    prompts = np.arange(10, 22).reshape(4, 3)
    drawn = torch.tensor([own[0].ids for own in sampler.sample(prompts.tolist(), 1, [[0]] * 4)])
    logits = plain(torch.from_numpy(prompts)).logits[:, -1]
    assert (logits.amax(1) - logits.gather(1, drawn)[:, 0]).max() < 0.05


@pytest.fixture
def fragile(tmp_path):
    """Its residual stream carries a large offset, which the norms remove only after bf16 has rounded."""
    model = build("gpt_neox")
    model.gpt_neox.layers[0].mlp.dense_4h_to_h.bias.data += 1024
    return saved(model.bfloat16(), tmp_path / "fragile")


@pytest.mark.parametrize("rank", [0, 2])
def test_auto_takes_fp32_for_a_model_that_bf16_distorts(rank, fragile, run, pairs, monkeypatch, caplog):
    usual = (f"model.path={fragile}", f"model.lora.rank={rank}", "train.max_steps=1", *held_out(pairs))
    exact = run(*usual)
    monkeypatch.setattr(loaded, "compute_precision", lambda *_: torch.bfloat16)  # as on a GPU
    result = run(*usual, "train.precision=auto")
    assert result.summary["inputs"]["train.precision"] == "fp32" and "so it runs in fp32" in caplog.text
    assert result.summary["eval"] == pytest.approx(exact.summary["eval"])


def test_a_reward_model_that_bf16_distorts_runs_in_fp32_too(fragile, run, monkeypatch):
    monkeypatch.setattr(loaded, "compute_precision", lambda *_: torch.bfloat16)
    usual = ("mode=reward", "train.max_steps=1", "train.precision=auto")
    assert run(*usual).summary["inputs"]["train.precision"] == "bf16"
    assert run(f"model.path={fragile}", *usual).summary["inputs"]["train.precision"] == "fp32"


@pytest.mark.parametrize(("began", "now"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_a_run_goes_on_in_its_precision_on_a_processor_that_would_choose_the_other(began, now, run, monkeypatch):
    monkeypatch.setattr(precisions, "_MIN_WIDTH_FOR_BF16", 1)
    monkeypatch.setattr(precisions, "has_bf16", lambda: began == torch.bfloat16)
    first = run("train.precision=auto", "train.max_steps=1")
    monkeypatch.setattr(precisions, "has_bf16", lambda: now == torch.bfloat16)
    later = run("train.precision=auto", "train.max_steps=1", f"continue_from={first.folder}")
    expected = "fp32" if began == torch.float32 else "bf16"
    assert first.summary["inputs"]["train.precision"] == later.summary["inputs"]["train.precision"] == expected


@pytest.mark.parametrize("rank", [0, 2])
def test_bf16_that_is_asked_for_stays_and_warns_only_where_it_distorts(rank, fragile, run, caplog):
    usual = ("train.precision=bf16", f"model.lora.rank={rank}", "train.max_steps=1")
    run(*usual)
    assert "train.precision=fp32" not in caplog.text
    assert run(f"model.path={fragile}", *usual).summary["inputs"]["train.precision"] == "bf16"
    assert "train.precision=fp32" in caplog.text


def test_a_cap_on_logits_that_is_not_known_is_noticed_however_small_the_logits_are():
    model = build("llama")
    model.register_forward_hook(lambda _, inputs, output: type(output)(logits=100 * torch.tanh(output.logits / 100)))
    choose_packing(scorer := Scorer(model), "padded", 64)
    assert scorer.logits is None


@pytest.mark.hub
@pytest.mark.slow
def test_pythia_is_warned_of_in_bf16_and_its_logits_are_not_rounded(run, pairs, caplog):
    usual = ("task=eval", "model.path=EleutherAI/pythia-70m", "model.reference=EleutherAI/pythia-70m", *held_out(pairs))
    exact, rounded = (run(*usual, f"train.precision={name}").summary["eval"] for name in ("fp32", "bf16"))
    assert "train.precision=fp32" in caplog.text
    assert rounded["logps/chosen"] == pytest.approx(exact["logps/chosen"], rel=0.05)


@pytest.mark.parametrize(
    ("in_bf16", "in_fp32", "passes"), [(0.01, 1, True), (0.04, 0, True), (0.04, 0.001, False), (0.2, 0, False)]
)
def test_fp32_decides_only_a_near_miss_in_bf16(in_bf16, in_fp32, passes):
    scorer = Scorer(tiny_model(), torch.bfloat16)

    def compare():
        return [(torch.tensor(1.0 + (in_fp32 if scorer.precision == torch.float32 else in_bf16)), torch.tensor(1.0))]

    assert proves_scores("It", scorer, compare) == passes and scorer.precision == torch.bfloat16
