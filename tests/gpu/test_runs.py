"""Whole runs on a GPU."""

import math
from contextlib import contextmanager

import pytest
import torch
from transformers import AutoModelForCausalLM, BertConfig, BertForSequenceClassification

from tests.gpu.support import GPU, REHEARSED, assert_same_curves, needs_gpu, not_rehearsed
from tests.pipeline.algorithms import test_grpo as test_online
from tests.support import pair_rows
from tests.tiny import TOKENIZER, saved
from tests.trainers.architectures import build
from tests.trainers.models.test_published import assert_scores_as_trained, held_out
from tests.trainers.models.test_quantization import rounded
from tests.trainers.training import test_adamw
from trainers.rewards.classifier import Classifier
from trainers.runtime.memory import free_memory
from trainers.scoring.scorer import Scorer
from trainers.training.sequence_trainer import SequenceTrainer

pytestmark = needs_gpu


@not_rehearsed
def test_a_run_lets_the_allocators_segments_grow_and_reports_the_memory_of_its_graphs(run):
    result = run("train.precision=bf16", "train.max_steps=2")
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    assert 1e9 * result.summary["speed"]["peak_gpu_gb"] > torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("mode", ["sft", "dpo", "kto"])
def test_a_whole_run_in_bf16_follows_the_padded_one_in_fp32(mode, run, caplog):
    usual, rows = (f"mode={mode}", "train.lr=1e-4"), pair_rows(32)
    ours = run(*usual, "train.precision=bf16", "train.micro_tokens=200", rows=rows)
    assert_same_curves(ours, run(*usual, "train.layout=padded", rows=rows), rel=0.02)
    assert "is not used" not in caplog.text and ours.summary["layout"] == "packed"


@not_rehearsed
@pytest.mark.parametrize("adapter", [[], ["model.lora.rank=4"]], ids=["all weights", "lora"])
def test_before_ampere_auto_trains_in_fp16_and_resumes(adapter, before_ampere, run, stop_at, caplog):
    usual = ("train.lr=1e-4", "train.batch_size=4", "train.save_every=2", *adapter)
    stop_at(3, *usual, "train.precision=auto")
    ours = run(*usual, "train.precision=auto", folder="stopped")
    assert_same_curves(ours, run(*usual, "train.layout=padded"), rel=5e-3)
    assert ours.summary["inputs"]["train.precision"] == "fp16" and "is not used" not in caplog.text


@pytest.mark.parametrize("kl", ["sampled", "exact"])
def test_a_grpo_step_in_bf16_is_a_plain_loops_in_fp32(kl, run, caplog):
    ours = run(*test_online.GRPO, "mode.beta=0.1", f"mode.kl={kl}", "train.max_steps=1", "train.precision=bf16")
    (expected,) = test_online.plain_loop(ours, beta=0.1, exact=kl == "exact")
    for name in ("grad_norm", "entropy"):
        assert ours.curve(f"train/{name}") == pytest.approx([expected[name]], rel=0.02)
    assert "is not used" not in caplog.text


@pytest.mark.parametrize("kl", ["sampled", "exact"])
def test_grpo_steps_in_fp16_are_a_plain_loops_in_fp32(kl, run, caplog):
    ours = run(
        *test_online.GRPO, "mode.beta=0.1", f"mode.kl={kl}", "train.precision=fp16", "sampling.max_new_tokens=24"
    )
    expected = test_online.plain_loop(ours, beta=0.1, exact=kl == "exact")
    for name in ("grad_norm", "entropy", "kl"):
        assert ours.curve(f"train/{name}") == pytest.approx([step[name] for step in expected], rel=0.02, abs=1e-5)
    assert len(expected) > 1 and "is not used" not in caplog.text


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_qlora_trains_as_lora_does_on_the_dequantized_weights_and_saves_what_it_trained(
    kind, run, pairs, tmp_path, caplog
):
    source = saved(model := build("llama"), tmp_path / "source")
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            weight.data = rounded(weight.data.to(GPU), kind).cpu()
    usual = ("model.lora.rank=8", "train.max_steps=3", "train.batch_size=4", *held_out(pairs))
    plain = run(f"model.path={saved(model, tmp_path / 'expanded')}", *usual)
    quantized = (f"model.path={source}", f"model.quantization={kind}", *usual)
    exact, rough = run(*quantized), run(*quantized, "train.precision=bf16")
    assert exact.curve()[0] == pytest.approx(math.log(2), abs=1e-4)
    assert_same_curves(exact, plain, rel=1e-3)
    assert_same_curves(rough, plain, rel=0.03)
    assert_scores_as_trained(AutoModelForCausalLM.from_pretrained(exact.folder / "model"), exact)
    assert "is not used" not in caplog.text


@pytest.mark.parametrize("name", test_adamw.LEAN)
def test_a_lean_optimizer_moves_the_weights_as_adamw_does_on_a_cpu(name, monkeypatch):
    settings = {"lr": 1e-2, "scales": [30, 1, 1, 1, 1] * 4, "max_norm": 0.5, "weight_decay": 2.0}
    expected, started, step = test_adamw.change("adamw", **settings), test_adamw.started, test_adamw.step

    def step_on_gpu(layer, optimizer, gradient_of, *others):
        step(layer, optimizer, lambda weight: gradient_of(weight).to(GPU), *others)

    def started_on_gpu(name, **settings):
        layer, optimizer = started(name, **settings)
        return layer.to(GPU), optimizer

    monkeypatch.setattr(test_adamw, "step", step_on_gpu)
    monkeypatch.setattr(test_adamw, "started", started_on_gpu)
    assert (test_adamw.change(name, **settings).cpu() - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("name", test_adamw.LEAN)
def test_a_run_with_a_lean_optimizer_resumes_after_a_crash_and_follows_adamws(name, run, stop_at, caplog):
    usual = ("mode=sft", "train.batch_size=4", "train.save_every=2")
    lean = (*usual, f"train.optimizer={name}", "train.precision=bf16")
    stop_at(3, *lean)
    ours, plain = run(*lean, folder="stopped"), run(*usual)
    falls = [torch.tensor(curve[1:]) - curve[0] for curve in (ours.curve(), plain.curve())]
    assert (falls[0] - falls[1]).norm() < 0.05 * falls[1].norm()
    assert "is not used" not in caplog.text


@contextmanager
def room_for(share, needed, monkeypatch):
    """Leave a share of what the steps need: in bytes on a GPU, whose allocator then fails, and in tokens on a CPU."""
    if REHEARSED:
        forward = Scorer.forward

        def within_room(scorer, batch, *others, **options):
            needed.append(batch.forest.size)
            if share and needed[-1] > share * needed[0]:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return forward(scorer, batch, *others, **options)

        with monkeypatch.context() as patch:
            patch.setattr(Scorer, "forward", within_room)
            yield
        return
    free_memory()
    torch.cuda.reset_peak_memory_stats()
    before, total = torch.cuda.memory_allocated(), torch.cuda.get_device_properties(GPU).total_memory
    if share:
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + share * needed[0]) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    needed.append(torch.cuda.max_memory_allocated() - before)


def test_a_step_that_runs_out_of_memory_is_repeated_in_halves_with_the_same_result(run, monkeypatch, caplog):
    count, train, needed = 8 if REHEARSED else 128, SequenceTrainer.train, []  # on a GPU, gigabytes of activations
    rows = [row | {"prompt": row["prompt"].ljust(900, "?")} for row in pair_rows(count)]
    usual = (f"train.batch_size={count}", "train.max_steps=2", f"train.micro_tokens={1024 * count}")

    def run_with(share):
        def limited(trainer, *arguments, **options):
            with room_for(share, needed, monkeypatch):
                yield from train(trainer, *arguments, **options)

        monkeypatch.setattr(SequenceTrainer, "train", limited)
        return run(*usual, "train.gradient_checkpointing=false", rows=rows)

    whole = run_with(None)
    assert "Out of memory" not in caplog.text
    assert_same_curves(run_with(0.4), whole, rel=1e-3)
    assert "Out of memory. Continuing with train.micro_tokens=" in caplog.text


@not_rehearsed
def test_grpos_reward_model_stays_on_the_gpu_and_scores_as_one_that_is_copied_in(run, tmp_path, monkeypatch):
    config = BertConfig(vocab_size=len(TOKENIZER), hidden_size=12, num_hidden_layers=1, num_labels=1)
    folder = saved(BertForSequenceClassification(config).bfloat16(), tmp_path / "reward")
    places, score = [], Classifier.__call__

    def checked(kept, episodes):
        scores = score(kept, episodes)
        copied = Classifier(kept.files, None, kept.device, kept.dtype)
        assert scores == pytest.approx(score(copied, episodes), abs=1e-6)
        weight, other = (next(each._model.parameters()) for each in (kept, copied))
        places.append((weight.device.type, weight.data_ptr(), other.device.type))
        return scores

    monkeypatch.setattr(Classifier, "__call__", checked)
    run("mode=grpo", "reward=model", f"reward.path={folder}", "sampling.max_new_tokens=4", "train.max_steps=2")
    assert places == [("cuda", places[0][1], "cpu")] * 2


@pytest.mark.skipif(REHEARSED or "H100 80GB" not in torch.cuda.get_device_name(), reason="needs a GPU")
def test_a_plan_for_this_h100_is_that_for_a_named_one(run):
    here, named = (run("task=plan", "train.precision=auto", *more).summary["plan"] for more in ([], ["plan.gpu=h100"]))
    assert here["memory_gb"] == pytest.approx(named["memory_gb"], rel=0.01)
    assert (here["gpu"], here["step_seconds"], here["peak_gb"]) == ("H100", named["step_seconds"], named["peak_gb"])
