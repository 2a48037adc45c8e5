"""TRL's side of a benchmark, as a process of its own: it trains, evaluates, or finds its best settings."""

import gc
import json
import math
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import datasets
import torch
import trl
from transformers import AutoProcessor, AutoTokenizer, BitsAndBytesConfig, ContinuousBatchingConfig, TrainerCallback
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.agent import TOOLS
from benchmarks.sides import (
    GROUPED,
    SAMPLING,
    WITHOUT_REFERENCE,
    Tuning,
    Workload,
    checksum,
    read_lines,
    sampling_figures,
)
from conf.schema import Config
from trainers.models.structure import vision_parts

_PAGE, _EPISODE_TOKENS = 32, 384  # tokens
_NAMES = {"reward": "Reward", "distill": "Distillation"}


def make_trainer(workload: Workload, tuning: Tuning, rows: Any, folder: Path) -> Any:
    torch.backends.cuda.enable_cudnn_sdp(False)  # as on our side, where the reason is given
    tokenizer = AutoTokenizer.from_pretrained(workload.teacher or workload.model)  # for the teacher's template
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if workload.images:
        tokenizer = AutoProcessor.from_pretrained(workload.model)
        tokenizer.image_processor.do_image_splitting = False
    options: dict[str, Any] = {"packing": tuning.packed} if workload.mode == "sft" else {}
    if workload.mode not in WITHOUT_REFERENCE:
        options = {"beta": workload.beta, "precompute_ref_log_probs": tuning.precomputed}
    options["max_length"] = workload.max_length
    if workload.lora_rank:  # so that both sides start from the same adapters
        options["seed"] = Config.seed
    if not workload.shuffle:
        options["train_sampling_strategy"] = "sequential"
    extras, name = _adapter_options(workload), _NAMES.get(workload.mode, workload.mode.upper())
    if workload.mode == "grpo":
        options, extras["reward_funcs"] = _grpo_options(workload, tuning), checksum
    if workload.turns > 1:  # its limit is for the whole episode
        options |= {"max_tool_calling_iterations": workload.turns - 1, "max_completion_length": _EPISODE_TOKENS}
        extras["tools"] = TOOLS
    bf16 = workload.bf16 and not tuning.fp32
    if workload.teacher:
        options = {"max_completion_length": workload.new_tokens, "shuffle_dataset": workload.shuffle}
        options["teacher_model_init_kwargs"] = {"dtype": "bfloat16" if bf16 else "float32"}
        extras["teacher_model"] = workload.teacher
    config = getattr(trl, f"{name}Config")(
        str(folder),
        model_init_kwargs={"dtype": torch.bfloat16 if bf16 and workload.lora_rank else torch.float32},  # as on our side
        use_cpu=not torch.cuda.is_available(),
        bf16=bf16,
        gradient_checkpointing=False,
        use_liger_kernel=tuning.liger,
        pad_to_multiple_of=None,  # it would pad for cuDNN's attention, which is off on both sides
        per_device_train_batch_size=tuning.micro_batch,
        per_device_eval_batch_size=tuning.micro_batch,
        gradient_accumulation_steps=workload.sequences // tuning.micro_batch,
        num_train_epochs=1,
        learning_rate=workload.lr,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **options,
    )
    trainer = getattr(trl, f"{name}Trainer")(
        workload.model, args=config, train_dataset=rows, processing_class=tokenizer, **extras
    )
    for part in vision_parts(trainer.model) if workload.images else ():
        part.requires_grad_(False)
    if workload.same_samples:
        replay(trainer, read_lines(Path(workload.same_samples)))
    for layer in trainer.model.modules():  # its SFT trainer leaves dropout on
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    if tuning.packed:  # a row is now many examples, so fewer rows make a step of the same size
        per_step = workload.batch_size * len(trainer.train_dataset) / len(rows)
        trainer.args.gradient_accumulation_steps = max(1, round(per_step / tuning.micro_batch))
    if tuning.grouped:  # its own switch looks for a column that a DPO dataset does not have
        sorted_steps = min(
            max((workload.stands_for or len(rows)) // (4 * workload.batch_size), 1), 50
        )  # as it would choose
        sampler = get_length_grouped_indices(
            list(map(_length, trainer.train_dataset)), workload.batch_size, sorted_steps
        )
        trainer._get_train_sampler = lambda *_: sampler
    return trainer


def _adapter_options(workload: Workload) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if workload.lora_rank:
        from peft import LoraConfig

        sizes = {"r": workload.lora_rank, "lora_alpha": 2 * workload.lora_rank}
        options["peft_config"] = LoraConfig(**sizes, target_modules="all-linear", task_type="CAUSAL_LM")
    if workload.nf4:
        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return options


def _grpo_options(workload: Workload, tuning: Tuning) -> dict[str, Any]:
    """It samples a whole step's replies in one call, as we do."""
    options: dict[str, Any] = {"beta": workload.beta, "shuffle_dataset": workload.shuffle}
    options |= {"num_generations": workload.samples, "max_completion_length": workload.new_tokens}
    if tuning.continuous:  # small pages let a group share its prompt, and the default cache takes half of the memory
        pages = workload.sequences * math.ceil(workload.max_length / _PAGE)
        size = "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size"  # its earlier name
        cache = {size: _PAGE, "num_blocks": pages, "max_batch_tokens": 1024}
        options |= {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": cache}
    return options


def replay(trainer: Any, samples: Sequence[dict[str, Any]]) -> None:
    """Give one of TRL's online trainers the lines of a samples.jsonl, in order, in place of its own samples.

    Its dataset must hold their prompts in the same order. Their rewards take the place of its one reward function's.
    """
    waiting, batch, turns_left = list(samples), list[dict[str, Any]](), list[list[dict[str, Any]]]()

    def generate(prompt_ids: list[list[int]], *_: Any, **__: Any) -> Any:
        if not any(turns_left):
            batch[:] = [waiting.pop(0) for _ in prompt_ids]
            turns_left[:] = [list(line.get("turns", [line])) for line in batch]
        turns = [own.pop(0) for own in turns_left if own]
        if prompt_ids != [turn["prompt_ids"] for turn in turns]:
            raise ValueError("TRL's prompts are not those that were sampled from")
        replies = [turn["reply_ids"] for turn in turns]
        return (replies, None, None) if isinstance(trainer, trl.GRPOTrainer) else replies

    trainer._generate_single_turn = generate
    trainer.reward_funcs = [lambda **_: [line["reward"] for line in batch]]


def _length(row: dict[str, Any]) -> int:
    if "input_ids" in row:
        return len(row["input_ids"])
    return len(row["prompt_ids"]) + max(len(row["chosen_ids"]), len(row["rejected_ids"]))


def train(workload: Workload, tuning: Tuning, rows: Any, folder: Path) -> dict[str, Any]:
    trainer = make_trainer(workload, tuning, rows, folder)
    figures = take_steps(trainer, workload)
    trainer.save_model()
    return figures | {"peak_gpu_gb": torch.cuda.max_memory_reserved() / 1e9 if torch.cuda.is_available() else None}


def take_steps(trainer: Any, workload: Workload) -> dict[str, Any]:
    seconds = trainer.train().metrics["train_runtime"]
    steps = [line for line in trainer.state.log_history if "loss" in line]
    curves = {"losses": [line["loss"] for line in steps], "norms": [line["grad_norm"] for line in steps]}
    return curves | {"step_seconds": seconds} | (sampling_figures(workload, steps) if workload.mode in SAMPLING else {})


def load_rows(workload: Workload, cache: str) -> Any:
    rows = datasets.load_dataset("json", data_files=workload.file, split="train", cache_dir=cache)
    return rows.cast_column("image", datasets.Image()) if workload.images else rows


def fill_caches(workload: Workload, tuning: Tuning, rows: Any, folder: Path) -> None:
    make_trainer(workload, tuning, rows, folder)


def evaluate(workload: Workload, tuning: Tuning, rows: Any, folder: Path) -> None:
    trainer = make_trainer(workload, tuning, rows, folder)
    trainer.evaluate(trainer.train_dataset)


class _StopHalfway(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = control.should_training_stop = state.global_step == state.max_steps // 2


def begin(workload: Workload, tuning: Tuning, rows: Any, folder: Path) -> None:
    trainer = make_trainer(workload, tuning, rows, folder)
    trainer.add_callback(_StopHalfway)
    trainer.train()


def resume(workload: Workload, tuning: Tuning, rows: Any, folder: Path) -> None:
    trainer = make_trainer(workload, tuning, rows, folder)
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model()


def search(workload: Workload, start: Tuning, rows: Any, folder: Path) -> list[tuple[dict[str, Any], float]]:
    """Double the micro-batch until that clearly slows it, then try the other settings. The fastest is first."""
    datasets.disable_caching()

    def seconds(tuning: Tuning, rows: Any = rows) -> float:
        gc.collect()
        started = time.perf_counter()
        try:
            make_trainer(workload, tuning, rows, folder).train()
        except torch.OutOfMemoryError:
            return math.inf
        return time.perf_counter() - started

    fewest = workload.batch_size if workload.mode in SAMPLING else start.micro_batch  # they take only whole steps
    seconds(start, rows.select(range(fewest)))  # the first pays for imports and fresh memory
    best, trials = start, {start: seconds(start)}
    for size in range(start.micro_batch + 1, workload.sequences + 1):
        if workload.sequences % size == 0 and size >= 2 * max(tuning.micro_batch for tuning in trials):
            larger = Tuning(size, grouped=workload.mode in GROUPED and not workload.images)
            trials[larger] = seconds(larger)
            if trials[larger] > 1.1 * trials[best]:  # more than noise
                break
            best = min(trials, key=trials.__getitem__)
    others = {"sft": Tuning(max(1, best.micro_batch // 2), packed=True)}
    others["grpo"] = replace(best, continuous=True, fp32=workload.bf16)  # in bf16, its continuous batching raises
    others["reward"] = others["distill"] = best
    other = best if workload.images else others.get(workload.mode, replace(best, precomputed=True))  # it refuses those
    trials[other] = trials.get(other) or seconds(other)
    if workload.bf16 and not torch.cuda.is_available():
        in_fp32 = replace(min(trials, key=trials.__getitem__), fp32=True)
        trials[in_fp32] = trials.get(in_fp32) or seconds(in_fp32)
    return [(asdict(tuning), trials[tuning]) for tuning in sorted(trials, key=trials.__getitem__)]


def main() -> None:
    action, settings, tuning, cache, folder = json.loads(sys.argv[1])
    workload = Workload(**settings)
    rows = load_rows(workload, cache)
    actions: dict[str, Any] = {each.__name__: each for each in (train, fill_caches, search, evaluate, begin, resume)}
    answer = actions[action](workload, Tuning(**tuning), rows, Path(folder))
    (Path(folder) / "answer.json").write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
