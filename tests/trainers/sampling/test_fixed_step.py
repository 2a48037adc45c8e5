"""The decoding pass of fixed shapes that a GPU captures as a CUDA graph. A CPU runs it uncaptured."""

import pytest

from tests.trainers.architectures import build
from tests.trainers.sampling.test_sampling import sampler, to_rounding
from trainers.sampling import engine, fixed_step, kv_cache

PROMPTS = [[5 + at] * (1 + at * 5 % 11) for at in range(7)]
SEEDS = [[at] for at in range(7)]


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gpt_oss", "qwen3_5_text"])
def test_it_samples_what_generate_samples_while_rows_end_and_begin_and_the_cache_grows(family, monkeypatch):
    captures, settings = [], {"stops": range(100, 130), "max_new_tokens": 40}
    monkeypatch.setattr(engine, "decoding_graphs", lambda scorer: lambda work: captures.append(work) or work)
    monkeypatch.setattr(fixed_step, "_MIN_ROWS", 2)
    monkeypatch.setattr(kv_cache, "_MIN_GROWTH", 8)
    room = 5 * (11 + 3 * 40 + 3 * 512 * (family == "qwen3_5_text"))
    fixed = sampler(build(family), batch_tokens=room, **settings)(PROMPTS, 3, SEEDS)
    assert fixed == to_rounding(sampler(build(family), "padded", **settings)(PROMPTS, 3, SEEDS))
    assert 3 < len(captures) < 15 and {turn.finish_reason for own in fixed for turn in own} == {"stop", "length"}
