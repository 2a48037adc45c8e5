"""What each optimizer gains in held-out loss, and in how much memory: python -m benchmarks.optimizers.

Each run is a whole process, from its imports to its saved model, on the same rows in the same order. With
--micro-batches it measures instead the error of a gradient that is summed in bf16.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks import rows
from benchmarks.sides import run_process
from benchmarks.synthetic import SMOLLM2
from data.batching.batches import make_batch
from data.examples import Example
from trainers.kernels.embeddings import allocate_gradient_buffers
from trainers.models.files import ModelFiles
from trainers.runtime.rounding import accumulate_without_bias
from trainers.scoring.fast_paths import speed_up_layers
from trainers.scoring.probe import choose_packing
from trainers.scoring.scorer import Scorer

OPTIMIZERS = ("adamw", "adamw_8bit", "adamw_bf16")
CASES = ("dpo:5e-7",)  # the rate for a large model, at which rounding matters most
DEMO = Path(__file__).parents[1] / "data" / "demo" / "train.jsonl"
MICRO_TOKENS = 128


@dataclass
class Outcome:
    before: float  # the held-out loss
    gain: float  # how far it fell
    peak_gb: float  # resident memory, or on a GPU the most that PyTorch allocated there


def measure(overrides: list[str], cache: Path) -> Outcome:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch) / "run"
        arguments = ["train.py", *overrides, f"run_dir='{folder}'", f"cache_dir='{cache}'"]
        _, resident = run_process(arguments, Path(scratch) / "log", cache)
        summary = json.loads((folder / "summary.json").read_text())
    before = summary["eval_before"]["loss"]
    return Outcome(before, before - summary["eval"]["loss"], summary["speed"].get("peak_gpu_gb", resident))


def table_row(case: str, optimizer: str, own: Outcome, adamw: Outcome) -> str:
    gain = f"{own.before:.4f} | {own.gain:.4f} | {own.gain / adamw.gain:.3f}"
    return f"| {case} | {optimizer} | {gain} | {own.peak_gb:.2f} | {own.peak_gb / adamw.peak_gb:.2f} |"


def summed_gradients(files: ModelFiles, examples: Sequence[Example], dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """Each weight's SFT gradient with a micro-batch for each example. The weights have bf16's values in either type."""
    model = files.weights(dtype)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().to(dtype)
        accumulate_without_bias(weight)
    speed_up_layers(model, model.device)
    choose_packing(scorer := Scorer(model), "auto", max(example.packed_tokens for example in examples))
    allocate_gradient_buffers(model)
    for example in examples:
        scorer(make_batch([Example(example.prompt, example.responses[:1])], scorer.packed)).sum().backward()
    return (weight.grad.flatten().double() for weight in model.parameters())


def gradient_error(files: ModelFiles, examples: Sequence[Example]) -> tuple[float, float]:
    """The norm of the bf16 sum's error, and its part along the fp32 sum, both relative to that sum's norm."""
    np.random.seed(0)
    sums = (summed_gradients(files, examples, dtype) for dtype in (torch.bfloat16, torch.float32))
    products = [[(a - b) @ (a - b), (a - b) @ b, b @ b] for a, b in zip(*sums, strict=True)]
    squared, along, total = torch.tensor(products).sum(0).tolist()
    return (squared / total) ** 0.5, along / total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, nargs="+", default=[DEMO], help="files of pairs")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--cases", nargs="+", default=CASES, help="each a mode and a rate")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--held-out", type=int, default=16, help="pairs")
    parser.add_argument("--max-length", type=int, default=96, help="longer rows are passed over")
    parser.add_argument("--micro-batches", type=int, help="measure a gradient's sum over so many instead")
    args = parser.parse_args()
    tokenizer = (files := ModelFiles(args.model, "--model")).tokenizer()
    if args.micro_batches:
        examples = rows.draw_pairs(args.data, args.micro_batches, tokenizer, args.max_length).examples
        error, bias = gradient_error(files, examples)
        return print(f"The sum in bf16 is off by {error:.2%} of the fp32 sum's norm, and by {bias:+.4%} along it.")
    pairs = rows.draw_pairs(args.data, args.held_out + args.steps * args.batch_size, tokenizer, args.max_length).rows
    print("| Mode and rate | Optimizer | Held-out loss | Gain | Of AdamW's | Peak (GB) | Of AdamW's |")
    print("|---|---|---|---|---|---|---|")
    with TemporaryDirectory() as name:
        scratch = Path(name)
        held_out = rows.write_rows(scratch / "held-out.jsonl", pairs[: args.held_out])
        train = rows.write_rows(scratch / "train.jsonl", pairs[args.held_out :])
        usual = [f"model.path='{args.model}'", "data=local", f"data.path='{train}'", f"data.eval_path='{held_out}'"]
        usual += [f"train.batch_size={args.batch_size}", f"train.micro_tokens={MICRO_TOKENS}"]
        usual += ["train.schedule=constant", "train.show_replies=0", "train.gradient_checkpointing=false"]
        usual += ["train.final_state=false", "train.epochs=1"]
        for case in args.cases:
            mode, rate = case.split(":")
            outcomes = {}
            for optimizer in OPTIMIZERS:
                overrides = [*usual, f"mode={mode}", f"train.lr={rate}", f"train.optimizer={optimizer}"]
                outcomes[optimizer] = measure(overrides, scratch / "cache")
                print(table_row(f"{mode}, {rate}", optimizer, outcomes[optimizer], outcomes["adamw"]), flush=True)


if __name__ == "__main__":
    main()
