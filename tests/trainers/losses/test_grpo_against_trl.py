"""Whole runs of `mode=grpo`, whose samples TRL's own trainers then learn from. Every step must agree."""

import peft
import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM

from benchmarks.peer import replay
from tests.support import Result, launch, phrase, run_in_process, write_rows
from trainers.models import tiny

PROMPTS, SAMPLES, NEW_TOKENS = 3, 4, 10
# One prompt's rewards are all equal, one's are partly missing, and one has a single reward.
KINDS = ["varied", "equal", "missing", "varied", "single", "varied"]
REWARD = """
def by_kind(completion_ids, kind, **_):
    def reward(at):
        missing = {"missing": at % 4 == 1, "single": at % 4 > 0}.get(kind[at])
        return None if missing else 0.5 if kind[at] == "equal" else sum(completion_ids[at]) % 97 / 97

    return [reward(at) for at in range(len(kind))]
"""
# Adam's usual epsilon would turn rounding errors in the smallest gradients into whole steps.
EPS, LR, ADAPTERS_LR = 1e-4, 1e-3, 1e-2
IN_TRL = {
    "grpo": {"loss_type": "dapo"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    "cispo": {"loss_type": "cispo"},
    "rloo": {},
}
NAMES_IN_TRL = {
    "mode.beta": "beta",
    "mode.updates": "num_iterations",
    "mode.clip": "epsilon",
    "mode.clip_high": "epsilon_high",
    "mode.scale_advantages": "scale_rewards",
    "sampling.temperature": "temperature",
}
ALWAYS_COMPARED = {"loss", "grad_norm", "reward", "reward_std", "frac_reward_zero_std"}
HARD = {"mode.updates": 3, "mode.beta": 0.3, "sampling.temperature": 0.8, "mode.unfinished": "drop"}
NARROW = {"mode.clip": 0.05, "mode.clip_high": 0.1}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with prompts, a reward, a tiny model that ends about half of its completions, and an adapter for it."""
    home = tmp_path_factory.mktemp("grpo")
    model, tokenizer = tiny.tiny_model(AutoModelForCausalLM, tiny.tiny_config()), tiny.tiny_tokenizer()
    model.get_input_embeddings().weight.data[:, 0] = 0.3  # the same in every token, so that it acts as a bias
    model.get_output_embeddings().weight.data[tokenizer.eos_token_id, 0] = 0.6
    model.save_pretrained(home / "model")
    tokenizer.save_pretrained(home / "model")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        settings = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(home / "model"), settings).save_pretrained(
            home / "adapter"
        )
    tokenizer.save_pretrained(home / "adapter")
    (home / "reward.py").write_text(REWARD)
    prompts = [[{"role": "user", "content": f"{at}. {phrase(at, 1 + at % 3)}?"}] for at in range(len(KINDS))]
    write_rows(home / "rows.jsonl", [{"prompt": p, "kind": kind} for p, kind in zip(prompts, KINDS, strict=True)])
    return home


def overrides(home, loss, settings):
    lora = "model.lora.rank" in settings
    usual = {
        "mode": "grpo",
        "mode.loss": loss,
        "mode.samples": SAMPLES,
        "model.path": home / ("adapter" if lora else "model"),
        "data": "local",
        "data.path": home / "rows.jsonl",
        "data.eval_fraction": 0,
        "data.shuffle": False,
        "reward": "function",
        "reward.function": f"{home / 'reward.py'}:by_kind",
        "sampling.max_new_tokens": NEW_TOKENS,
        "train.batch_size": PROMPTS,
        "train.lr": ADAPTERS_LR if lora else LR,
        "train.eps": EPS,
        "train.precision": "fp32",
        "cache_dir": home / "cache",
    }
    return [f"{name}={value}" for name, value in (usual | settings).items()]


def steps_of_trl(home, loss, settings, ours):
    """What TRL logs for each step on our samples. A step is one micro-batch, so that its means are the step's."""
    lora, samples = "model.lora.rank" in settings, ours.lines("samples.jsonl")
    options = (
        {"beta": 0.0} | IN_TRL[loss] | {NAMES_IN_TRL[key]: settings[key] for key in settings.keys() & NAMES_IN_TRL}
    )
    if loss == "cispo" and "epsilon_high" in options:
        options["epsilon_high"] += 1
    kind = "RLOO" if loss == "rloo" else "GRPO"
    config = getattr(trl, f"{kind}Config")(
        str(ours.folder / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=SAMPLES * settings.get("train.batch_size", PROMPTS),
        num_generations=SAMPLES,
        max_completion_length=NEW_TOKENS,
        mask_truncated_completions=settings.get("mode.unfinished") == "drop",
        shuffle_dataset=False,
        num_train_epochs=1,
        learning_rate=ADAPTERS_LR if lora else LR,
        adam_epsilon=EPS,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    model, tokenizer = AutoModelForCausalLM.from_pretrained(home / "model"), tiny.tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token  # TRL takes a sampled padding token for an end

    def function(**_):
        pytest.fail("TRL scored the samples anew")

    trainer = getattr(trl, f"{kind}Trainer")(
        peft.PeftModel.from_pretrained(model, home / "adapter", is_trainable=True) if lora else model,
        function,  # named as our term is
        config,
        Dataset.from_list([{"prompt": line["prompt"]} for line in samples[::SAMPLES]]),
        processing_class=tokenizer,
    )
    replay(trainer, samples)
    trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line]


def skips_completions(samples, step):
    sampled = max(line["step"] for line in samples if line["step"] <= step)
    return any(KINDS[line["index"]] != "varied" for line in samples if line["step"] == sampled)


def assert_agree(home, loss, settings, ours):
    samples, lines = ours.lines("samples.jsonl"), [line for line in ours.lines() if "train/loss" in line]
    assert {line["finished"] for line in samples} == {True, False} and None in [line["reward"] for line in samples]
    compared = set()
    for line, theirs in zip(lines, steps_of_trl(home, loss, settings, ours), strict=True):
        shared = {name: value for name, value in theirs.items() if f"train/{name}" in line and value is not None}
        del shared["epoch"]  # ours counts the prompts that have been sampled
        if not settings.get("mode.beta") and skips_completions(samples, line["step"]):
            del shared["entropy"]  # their part of ours is an estimate
        assert {name: line[f"train/{name}"] for name in shared} == pytest.approx(shared, rel=1e-4, abs=1e-6), line
        compared |= shared.keys()
    assert compared >= ALWAYS_COMPARED | ({"kl", "entropy"} if settings.get("mode.beta") else set())
    assert max(ours.curve("train/frac_reward_zero_std")) > 0
    if settings.get("mode.updates", 1) > 1:
        clipped = {"cispo_clip_ratio"} if loss == "cispo" else {"clip_ratio/low_mean", "clip_ratio/high_mean"}
        assert clipped <= compared and all(max(ours.curve(f"train/{name}")) > 0 for name in clipped)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def spelled(value):
    return ",".join(f"{key.rpartition('.')[2]}={each}" for key, each in value.items()) if type(value) is dict else None


@pytest.mark.parametrize(
    ("loss", "settings"),
    [
        ("grpo", HARD | {"train.micro_tokens": 1}),
        ("rloo", {"mode.updates": 2, "mode.beta": 0.3, "model.lora.rank": 4}),
        *(slow(loss, {}) for loss in IN_TRL),
        *(slow(loss, {"mode.beta": 0.3, "model.lora.rank": 4}) for loss in IN_TRL),
        *(slow(loss, HARD | NARROW | {"train.micro_tokens": 40}) for loss in ("grpo", "dr_grpo", "gspo", "rloo")),
        *(slow(loss, NARROW | {"mode.updates": 3, "train.layout": "padded"}) for loss in ("grpo", "gspo", "rloo")),
        slow("cispo", HARD | {"mode.clip_high": 0.1, "train.micro_tokens": 40}),
        slow("dr_grpo", {"mode.scale_advantages": True, "mode.updates": 2}),
        slow("grpo", {"mode.scale_advantages": False, "sampling.temperature": 1.2}),
        slow("grpo", {"train.batch_size": 1}),  # a step that has nothing to learn still moves, by Adam's momentum
    ],
    ids=spelled,
)
def test_each_step_has_trls_loss_gradient_norm_and_metrics(loss, settings, home, tmp_path):
    assert_agree(home, loss, settings, run_in_process(tmp_path / "run", *overrides(home, loss, settings)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "settings"),
    [
        ("grpo", HARD | {"parallel": "fsdp", "train.micro_tokens": 40}),
        ("gspo", NARROW | {"mode.updates": 3, "mode.beta": 0.3, "parallel": "ddp", "model.lora.rank": 4}),
        ("rloo", HARD | {"parallel": "fsdp", "model.lora.rank": 4}),
        ("dr_grpo", {"parallel": "ddp", "train.batch_size": 1}),  # a rank may have nothing to do
    ],
    ids=spelled,
)
def test_two_ranks_give_the_same(loss, settings, home, tmp_path):
    launch(tmp_path, *overrides(home, loss, settings), "run_dir=run", ranks=2)
    assert_agree(home, loss, settings, Result(tmp_path / "run"))
