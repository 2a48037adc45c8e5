"""The drift on the bundled general prompts, against plain passes of the first and the last weights."""

import json
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM

from pipeline.reporting.verdict import verdict
from pipeline.runs.stored import StoredRun
from tests.support import ROOT, Result, launch
from tests.teachers import divergence, next_tokens, write_model
from trainers.models import tiny

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("start"), 1)


@torch.no_grad()
def plain_drift(start, end):
    models, tokenizer, values = (
        [AutoModelForCausalLM.from_pretrained(path) for path in (start, end)],
        tiny.tiny_tokenizer(),
        [],
    )
    for row in map(json.loads, (ROOT / "data" / "general" / "train.jsonl").read_text().splitlines()):
        turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True).input_ids
        reply = tokenizer.apply_chat_template(turns).input_ids[len(prompt) :]
        before, after = (next_tokens(model, prompt, reply) for model in models)
        parts = [side.gather(1, before.topk(32).indices) for side in (after, before)]
        values.append(divergence(*(torch.cat([p, 1 - p.sum(1, keepdim=True)], 1) for p in parts), "forward_kl"))
    return torch.cat(values).mean().item()


@pytest.mark.parametrize(
    "given",
    [
        "mode=sft",
        pytest.param("mode=dpo model.lora.rank=4 train.layout=padded", marks=slow),
        pytest.param("mode=grpo reward=brevity sampling.max_new_tokens=8 train.max_steps=2", marks=slow),
    ],
)
def test_the_drift_is_the_kl_from_the_start_and_changes_no_step(run, start, given):
    given = (f"model.path={start}", *given.split())
    result, plain = run(*given, "train.measure_drift=true"), run(*given)
    drift = result.summary["drift"]
    assert drift == pytest.approx(plain_drift(start, result.folder / "model"), rel=1e-3)
    assert f"drifted {drift:.2g} nats per token" in verdict(StoredRun.read(result.folder))
    assert result.lines() == plain.lines() and plain.summary.get("drift") is None


@slow
def test_a_resumed_run_and_two_ranks_measure_from_the_start_too(run, stop_at, start, pairs, tmp_path):
    given = (f"model.path={start}", "train.measure_drift=true", "mode=sft")
    stop_at(1, *given, number=signal.SIGTERM)
    launch(tmp_path, *given, f"data.path={pairs}", "train.precision=fp32", "parallel=fsdp", "run_dir=two", ranks=2)
    for result in (run(*given, folder="stopped"), Result(tmp_path / "two")):
        assert result.summary["drift"] == pytest.approx(plain_drift(start, result.folder / "model"), rel=1e-3)
