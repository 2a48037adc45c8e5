"""preftune against TRL, on the same rows, model, precision, global batch and optimizer: `make bench`.

For each kind of work, a short run at matched settings must first give the same losses and gradient norms.
TRL then tries its settings on a few rows, and the sides run in turn, each run a whole process with empty
caches, from its imports to its saved model. Without --model and --work, it races DPO on three models and GRPO on
one, without and with tools, distillation, and DPO and GRPO on images. Then it times sampling and, as
benchmarks.features does, every other feature.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

from benchmarks import features, synthetic
from benchmarks.races import Bench, say
from data.errors import UserError

WORKS = ("dpo", "ranked", "kto", "sft", "scale", "sampling", "grpo", "agent", "distill", "images", "image_grpo")
DISTILGPT2 = "distilbert/distilgpt2"
HEADLINE = {DISTILGPT2: 64, synthetic.SMOLLM2: 64, synthetic.HYBRID: 32}  # with their numbers of pairs
SAMPLED = synthetic.SMOLLM2  # the model of the headline's GRPO and sampling


@contextmanager
def opened(args: argparse.Namespace, model: str, pairs: int) -> Iterator[Bench]:
    """A bench for one model, with `pairs` unless --pairs is given."""
    with TemporaryDirectory() as scratch:
        bench = Bench(argparse.Namespace(**vars(args) | {"model": model, "pairs": args.pairs or pairs}), Path(scratch))
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} threads"
        say(f"{model} on {device}, in {'bf16' if bench.bf16 else 'fp32'}. Medians, with ranges in brackets.")
        yield bench
    say(f"\nThe rows and each run's figures are in {bench.folder}\n")


def headline(args: argparse.Namespace) -> None:
    table = ["| Work | Speed | Share of TRL's memory, with its live reference |", "|---|---|---|"]
    for model, pairs in HEADLINE.items():
        with opened(args, model, pairs) as bench:
            ratio, memory = bench.dpo(caches=False)
        table.append(f"| DPO, {model}, {bench.args.pairs} pairs | {ratio} | {memory:.2f} |")
    with opened(args, SAMPLED, 64) as bench:
        ratio, memory = bench.grpo()
        table.append(f"| GRPO, {SAMPLED}, {args.prompts} prompts, for each sampled token | {ratio} | {memory:.2f} |")
        ratio, memory = bench.agent()
        table.append(
            f"| GRPO with tools, {args.agent_prompts} prompts, for each sampled token | {ratio} | {memory:.2f} |"
        )
        ratio, memory = bench.distill()
        table.append(
            f"| Distillation, {args.distill_prompts} prompts, for each sampled token | {ratio} | {memory:.2f} |"
        )
        for name, (ratio, memory) in bench.images().items():
            table.append(f"| DPO, {args.image_pairs} pairs with {name} | {ratio} | {memory:.2f} |")
        ratio, memory = bench.image_grpo()
        table.append(f"| GRPO, {args.prompts} prompts with images, for each sampled token | {ratio} | {memory:.2f} |")
        say("\n".join(["", *table, ""]))
        bench.sampling()
    features.main([])


def one_model(args: argparse.Namespace) -> None:
    model = args.model or DISTILGPT2
    with opened(args, model, HEADLINE.get(model, 64)) as bench:
        for work in args.work or WORKS:
            say(f"\n## {work}\n")
            getattr(bench, work)()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    models = f"a hub id, a folder, or one of {', '.join(synthetic.MODELS)}"
    parser.add_argument("--model", help=f"{models}; with --work alone, {DISTILGPT2}")
    parser.add_argument("--data", type=Path, nargs="+", help="files of pairs, drawn from in turn; none: made-up pairs")
    parser.add_argument("--work", nargs="+", choices=WORKS, help="what to measure; with --model alone, all")
    parser.add_argument("--pairs", type=int, help=f"a multiple of the batch size: 64, or 32 for {synthetic.HYBRID}")
    parser.add_argument("--batch-size", type=int, default=8, help="rows in a step")
    parser.add_argument("--max-length", type=int, default=512, help="longer pairs are passed over")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each side")
    parser.add_argument("--sampling-repeats", type=int, default=1, help="runs of each sampler")
    parser.add_argument("--trial-rows", type=int, default=8, help="rows on which TRL tries each setting")
    parser.add_argument("--prompts", type=int, default=8, help="prompts to sample from, in sampling and grpo")
    parser.add_argument("--step-prompts", type=int, default=4, help="prompts in a step of grpo")
    parser.add_argument("--agent-prompts", type=int, default=4, help="prompts in agent, two to a step")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M", help="in distill, in place of --model")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="in distill")
    parser.add_argument("--distill-prompts", type=int, default=16, help="a multiple of the batch size, up to 96")
    parser.add_argument("--distill-tokens", type=int, default=128, help="the most tokens of a sample in distill")
    parser.add_argument("--vision-model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="in the races on images")
    parser.add_argument("--image-pairs", type=int, default=32, help="a multiple of the batch size, up to --pairs")
    parser.add_argument(
        "--llama-cpp", type=Path, help="llama-batched-bench, to time in sampling; needs the package gguf"
    )
    parser.add_argument("--trl-micro-batch", type=int, help="skip TRL's trials, and give it this and a live reference")
    continuous = "with --trl-micro-batch, in grpo and agent: TRL samples by continuous batching"
    parser.add_argument("--trl-continuous", action="store_true", help=continuous)
    cached = "also time TRL as a later job of a sweep, with its reference scores on disk"
    parser.add_argument("--cached-trl", action=argparse.BooleanOptionalAction, default=True, help=cached)
    args = parser.parse_args()
    counts = [args.pairs] if args.pairs is not None else [64] if args.model or args.work else HEADLINE.values()
    if args.batch_size < 2 or any(count % args.batch_size or count < 6 for count in counts):
        parser.error("--pairs must be 6 or more, and a multiple of a --batch-size of 2 or more")
    if min(args.repeats, args.sampling_repeats, args.prompts, args.step_prompts, args.trial_rows - 1) < 1:
        parser.error("The repeats, --prompts and --step-prompts must be 1 or more, and --trial-rows 2 or more")
    if "grpo" in (args.work or WORKS) and args.prompts % args.step_prompts:
        parser.error("for grpo, --prompts must be a multiple of --step-prompts")
    if args.agent_prompts < 2 or args.agent_prompts % 2:
        parser.error("--agent-prompts must be an even number")
    transformers.logging.disable_progress_bar()
    try:
        (one_model if args.model or args.work else headline)(args)
    except UserError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
