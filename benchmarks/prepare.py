"""Time the preparation of preference pairs, here and in TRL: python -m benchmarks.prepare [SIZE ...]

Both sides read one JSON Lines file of multi-turn pairs with one tokenizer and hold nothing out, each run
in a process of its own. The clock covers the way from the file to tokens on disk. Imports and loading the
tokenizer are timed apart, and TRL's model is not timed at all. Each side keeps its default of one
process; ours tokenizes in batches, on several threads, so the processor time is given too.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, count, cycle, islice
from math import nan
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

MAX_LENGTH = 1024
Pair = dict[str, list[dict[str, str]]]


class Clock:
    """Adds up the wall and processor time of its blocks."""

    wall = cpu = 0.0

    def __enter__(self) -> None:
        self.wall -= time.perf_counter()
        self.cpu -= time.process_time()

    def __exit__(self, *_: object) -> None:
        self.wall += time.perf_counter()
        self.cpu += time.process_time()


def synthetic_pairs() -> Iterator[Pair]:
    """One to four user turns of made-up words, of HH's size: about 200 tokens a conversation."""
    from data.layouts.turns import turn

    rng = random.Random(0)
    common = "the of and to a in is you that it for on with as I can are this be have not or what how"
    parts = "con ter ing pro ment er al re de tion ly man ver an est or in ex able per"
    words = common.split() + ["".join(rng.choices(parts.split(), k=2)) for _ in range(2000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def say(role: str, mean: int) -> dict[str, str]:
        size = 3 + int(rng.expovariate(1 / mean))
        return turn(role, " ".join(rng.choices(words, cum_weights=weights, k=size)).capitalize() + ".")

    while True:
        past = [message for _ in range(rng.randrange(4)) for message in (say("user", 9), say("assistant", 32))]
        sides = {side: [say("assistant", 32)] for side in ("chosen", "rejected")}
        yield {"prompt": [*past, say("user", 9)], **sides}


def file_pairs(path: Path) -> Iterator[Pair]:
    """The pairs of a data file, as messages, again and again."""
    from benchmarks import rows
    from data.layouts.turns import as_messages

    pairs = [rows.as_row(as_messages(record), chat=True) for record in rows.file_pairs(path, Counter())]
    if not pairs:
        sys.exit(f"{path} holds no pairs. Give a file with chosen and rejected replies.")
    return cycle(pairs)


def write_pairs(pairs: Iterator[Pair], size: int, file: Path) -> None:
    """Each turn gets a number, so that no two rows share a text that a cache could answer."""
    numbers = count()
    with file.open("w") as stream:
        for pair in islice(pairs, size):
            row = {
                column: [message | {"content": f"{message['content']} {next(numbers)}"} for message in turns]
                for column, turns in pair.items()
            }
            stream.write(json.dumps(row) + "\n")


def run_preftune(file: str, name: str, cache: Path, start: Clock, work: Clock) -> int:
    with start:
        from transformers import AutoTokenizer

        from conf.schema import Data, Source
        from data.corpus.corpus import load_corpora
        from data.corpus.prepare import ExampleSpec

        tokenizer = AutoTokenizer.from_pretrained(name)
    config = Data(sources={"rows": Source(path=file, chat=False)}, eval_fraction=0, max_length=MAX_LENGTH)
    with work:
        return len(load_corpora(config, tokenizer, ExampleSpec("pairs"), 0, cache)[0])


def run_trl(file: str, name: str, cache: Path, start: Clock, work: Clock) -> int:
    with start:
        import datasets
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from trl import DPOConfig, DPOTrainer

        tokenizer = AutoTokenizer.from_pretrained(name)
    from trainers.models.tiny import tiny_config

    class TimedTrainer(DPOTrainer):
        def _prepare_dataset(self, *args: Any, **options: Any) -> Any:
            with work:
                return super()._prepare_dataset(*args, **options)

    datasets.disable_progress_bars()
    with work:
        rows = datasets.load_dataset("json", data_files=file, split="train", cache_dir=str(cache))
    config = DPOConfig(str(cache), max_length=MAX_LENGTH, use_cpu=True, bf16=False, report_to="none")
    policy, reference = (AutoModelForCausalLM.from_config(tiny_config()) for _ in range(2))
    trainer = TimedTrainer(policy, reference, config, train_dataset=rows, processing_class=tokenizer)
    return len(trainer.train_dataset)


SIDES = {"preftune": run_preftune, "trl": run_trl}


def worker(side: str, file: str, tokenizer: str, cache: str) -> None:
    start, work = Clock(), Clock()
    examples = SIDES[side](file, tokenizer, Path(cache), start, work)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    figures = {"examples": examples, "seconds": work.wall, "cpu": work.cpu, "imports": start.wall}
    print(json.dumps(figures | {"peak_gb": peak / 1e9}))


def measure(side: str, file: Path, tokenizer: str) -> dict[str, float]:
    arguments = [side, str(file), tokenizer, str(file.with_name(side))]
    command = [sys.executable, "-m", "benchmarks.prepare", "--worker", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"The {side} run failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[30_000, 300_000], help="numbers of pairs")
    parser.add_argument("--data", type=Path, help="vary this file's pairs instead of making some up")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="with a template")
    parser.add_argument("--only", choices=list(SIDES), help="run one side alone")
    parser.add_argument("--worker", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return worker(*args.worker)
    columns = ["Pairs", "Side", "Kept", "First (s)", "CPU (s)", "ms a pair", "Peak RSS (GB)", "Second (s)"]
    columns += ["Imports (s)", "Time / preftune's"]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for size in args.sizes:
        with TemporaryDirectory() as folder:
            file = Path(folder) / "pairs.jsonl"
            write_pairs(file_pairs(args.data) if args.data else synthetic_pairs(), size, file)
            seconds = {}
            for side in [args.only] if args.only else SIDES:
                first, second = measure(side, file, args.tokenizer), measure(side, file, args.tokenizer)
                seconds[side] = first["seconds"]
                figures = [first["seconds"], first["cpu"], 1000 * first["seconds"] / size, first["peak_gb"]]
                figures += [second["seconds"], second["imports"], seconds[side] / seconds.get("preftune", nan)]
                cells = [f"{size:,}", side, f"{first['examples']:,}", *(f"{value:.2f}" for value in figures)]
                print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
