"""Runs each kind of work on the fake GPU, as it is and with planted faults, and writes what it saw as JSON.

python -m tests.benchmarks.on_fake_gpu FILE CASE ...
"""

import benchmarks.counts  # noqa: F401  # isort: skip

import json
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from transformers import AutoConfig

from benchmarks.counts.cards import A100, H100, T4
from benchmarks.counts.fake_gpu import GPU, fake_gpu
from benchmarks.counts.forests import our_operations
from benchmarks.counts.steps import alone, count_step, empty_model, load
from conf.schema import Config, Mode, Sampling, Train
from data.examples import Example, Response
from tests.episodes import episode
from tests.trainers.architectures import PACKABLE, VOCABULARY
from tests.trainers.fast_paths import install
from trainers.losses.policy_gradient import PolicyLoss
from trainers.memory.checkpointing import Checkpointing, checkpoint_blocks
from trainers.memory.estimate import MemorySetting
from trainers.models.precision import compute_precision
from trainers.models.structure import blocks
from trainers.sampling.engine import SamplingEngine
from trainers.training.token_trainer import EpisodeBatch, TokenTrainer

NEW_TOKENS = 3
FAULTS = {
    "clean": lambda hidden: None,
    "wrong device": lambda hidden: hidden + torch.ones(hidden.shape[-1]),
    "host read": lambda hidden: hidden.sum().item(),
}


@cache
def scorer_of(family="qwen3", rank=0, quantization="none", reward=False, layout="packed", trained=torch.float32):
    sizes = PACKABLE[family]
    if family == "qwen3":  # one layer shows all, in half the time
        sizes = sizes | {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
    config = AutoConfig.for_model(family, **sizes, vocab_size=VOCABULARY, pad_token_id=0)
    precision = compute_precision(Config(), GPU, files=True)
    model = empty_model(config, rank, quantization, reward=reward, trained=trained, frozen=precision)
    return load(model, layout=layout, precision=precision)


def training(mode, optimizer="adamw", router_weight=0.0, checkpointing=None, **model):
    def work(gpu, scorer):
        replies = 1 if mode in ("sft", "kto") else 2
        responses = [Response([7, 8, 9]), Response([7, 10])][:replies]
        rows = [Example([at, 5, 6], responses, [(0, 1)] * (replies - 1), at == 3) for at in (3, 4)]
        settings = Mode(name=mode, router_weight=router_weight)
        step = count_step(gpu, scorer, rows, MemorySetting(8), settings, Train(optimizer=optimizer))
        assert step.reading
        return step.tally

    def prepared():
        if not checkpointing:
            return scorer_of(**model)
        scorer = scorer_of.__wrapped__(**model)
        checkpoint_blocks(scorer.model).setting = checkpointing
        return scorer

    return prepared, work


def grpo(kl):
    """A second update on a batch, whose reference scores are known by then unless the KL is exact."""

    def work(gpu, scorer):
        config = Config(mode=Mode(name="grpo", samples=2, beta=0.1, kl=kl, updates=2), train=Train(batch_size=2))
        install(scorer, "The fused entropy", config=config)
        executor = alone(scorer, 8)
        reference = SimpleNamespace(use=lambda use: use(SimpleNamespace(scorer=scorer, executor=executor)))
        trainer = TokenTrainer(executor, PolicyLoss.of(config), reference, config)
        samples = [([7, 8], 0.0), ([9], 1.0)], [([7, 8], None), ([9], 1.0)]
        groups = EpisodeBatch(
            [
                [
                    episode(prompt_ids=[3 + at, 5], ids=ids, logprobs=[-1] * len(ids), reward=reward)
                    for ids, reward in own
                ]
                for at, own in enumerate(samples)
            ]
        )
        trainer.read(trainer.queue(trainer.prepare(groups), 1e-6))
        gpu.restart()
        trainer.queue(trainer.prepare(groups), 1e-6)
        return gpu.tally

    return lambda: scorer_of.__wrapped__(rank=2), work


def sampling(continuous=True, **model):
    def work(gpu, scorer):
        scorer.sampling.continuous = continuous  # its proof compares numbers on the host
        settings = Sampling(max_new_tokens=NEW_TOKENS, top_p=0.9)
        sampler = SamplingEngine(scorer, settings, [2], VOCABULARY)
        gpu.restart()
        sampler.sample([[5, 6, 7], [5, 8]], 2, [[0], [1]])
        return gpu.tally

    return lambda: scorer_of(**model), work


CASES = {
    **{mode: training(mode) for mode in ("sft", "dpo", "kto")},
    "reward": training("reward", reward=True),
    "lora": training("dpo", rank=2),
    "nf4": training("dpo", rank=2, quantization="nf4"),
    "sampling": sampling(),
    "sampling with nf4": sampling(rank=2, quantization="nf4"),
    "int8": training("dpo", rank=2, quantization="int8"),
    "checkpointed": training("dpo", rank=2, checkpointing=Checkpointing(blocks=True, tile=3)),
    "adamw_8bit": training("dpo", "adamw_8bit"),
    "adamw_bf16": training("dpo", "adamw_bf16", trained=torch.bfloat16),
    "padded": training("dpo", layout="padded"),
    "gpt2": training("dpo", family="gpt2"),
    "gemma2": training("dpo", family="gemma2"),
    "hybrid": training("dpo", family="qwen3_5_text"),
    "convolutions": training("dpo", family="lfm2"),
    "moe": training("dpo", family="qwen3_moe", rank=2, router_weight=0.1),
    "grpo": grpo("sampled"),
    "grpo with the exact kl": grpo("exact"),
    "sampling a hybrid": sampling(family="qwen3_5_text"),
    "full moe": training("dpo", family="qwen3_moe"),
}
CARDS = {card.name: card for card in (H100, A100, T4)}


def outcome(gpu, work, scorer, fault):
    """The error that the work raises with a fault planted in its first block, or else its waits."""

    def planted(block, inputs):
        FAULTS[fault](inputs[0])

    with blocks(scorer.model)[0].register_forward_pre_hook(planted):
        try:
            tally = work(gpu, scorer)
        except RuntimeError as error:
            if fault == "clean":
                raise
            scorer.zero_grad()
            return {"error": str(error)}
    return {"waits": Counter(tally.waits), "operations": tally.operations}


def by_hand(gpu):
    """A few operations whose count is easy to work out."""
    held = gpu.memory.now
    wide, thin = torch.empty(100, 200, device=GPU), torch.empty(200, 8, device=GPU)
    gpu.restart()
    (wide @ wide.T).relu()
    wide.bfloat16()
    wide @ thin
    wide[torch.tensor([1, 2])]
    tally, peak = gpu.tally, gpu.memory.peak
    gpu.restart()
    counts = {"operations": tally.operations, "traffic": tally.traffic, "flops": tally.flops}
    return counts | {"waits": tally.waits, "peak": peak - held}


def mistakes(gpu):
    """What each card says to operations that only some of them have."""

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device=GPU)

    def flash(dtype):
        heads = empty(1, 2, 8, 8, dtype=dtype)
        torch.ops.aten._scaled_dot_product_flash_attention(heads, heads, heads)

    def grouped(dtype):
        torch._grouped_mm(empty(16, 16, dtype=dtype), empty(2, 16, 16, dtype=dtype), empty(2, dtype=torch.int32))

    operations = {
        "out_dtype": lambda: torch.mm(empty(8, 8), empty(8, 8), out_dtype=torch.float32),
        "bf16": lambda: empty(8, 8) @ empty(8, 8),
        "flash in fp16": lambda: flash(torch.float16),
        "flash in fp32": lambda: flash(torch.float32),
        "grouped in bf16": lambda: grouped(torch.bfloat16),
        "grouped in fp32": lambda: grouped(torch.float32),
    }
    for card in CARDS.values():
        gpu.become(card)
        for name, operation in operations.items():
            gpu.restart()
            try:
                operation()
            except RuntimeError:
                yield f"{card.name} refuses {name}"
            if gpu.tally.waits:
                yield f"{card.name} waits for {name}"


def planted_on_cards(gpu):
    """A step in which preftune takes a T4 for an Ampere, and one in which it leaves an H100's experts in fp32."""
    gpu.become(T4)
    scorer, work = scorer_of.__wrapped__(), CASES["dpo"][1]
    try:
        with patch("trainers.kernels.varlen.is_ampere", return_value=True):
            work(gpu, scorer)
    except RuntimeError as error:
        yield str(error)
    gpu.become(H100)
    with patch("trainers.patches.faster.compute_dtype", return_value=torch.float32):
        yield from set(work(gpu, scorer_of.__wrapped__("qwen3_moe")).waits)


def by_segments(gpu):
    """The operations for 2 and for 16 pairs of uneven lengths, which start alike."""
    rows = [
        Example([1, 2, 3, *[4 + at] * (5 + at)], [Response([5] * (2 + at % 5)), Response([6] * 3)], [(0, 1)])
        for at in range(16)
    ]

    def counted(family):
        config = AutoConfig.for_model(family, **PACKABLE[family] | {"head_dim": 16}, vocab_size=VOCABULARY)
        return our_operations(gpu, empty_model(config), [rows[:2], rows])

    counts = {family: counted(family) for family in ("gemma2", "qwen3_5_text")}
    with patch("trainers.scoring.scorer_paths.MIN_HEAD_SIZE", 32):
        return counts | {"gemma2 without FlexAttention": counted("gemma2")}


CHECKS = {
    "by hand": by_hand,
    "mistakes": lambda gpu: list(mistakes(gpu)),
    "planted on cards": lambda gpu: list(planted_on_cards(gpu)),
    "by segments": by_segments,
}


def result(gpu, name):
    """`name` is a check, a case, or CASE@CARD."""
    case, _, card = name.partition("@")
    if (card := CARDS[card or "H100"]) != H100 or gpu.card != H100:
        gpu.become(card)
        scorer_of.cache_clear()
    if case in CHECKS:
        return CHECKS[case](gpu)
    prepared, work = CASES[case]
    scorer = prepared()
    return {fault: outcome(gpu, work, scorer, fault) for fault in (FAULTS if card == H100 else ["clean"])}


if __name__ == "__main__":
    with fake_gpu() as gpu:
        results = {name: result(gpu, name) for name in sys.argv[2:]}
    Path(sys.argv[1]).write_text(json.dumps(results))
