"""Count what a DPO micro-batch costs the host and the GPU, without a GPU. benchmarks/README.md explains the tables."""

import argparse
import sys
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.counts import forests, host
from benchmarks.counts.cases import CASES, MICRO_BATCHES, Case, count
from benchmarks.counts.fake_gpu import fake_gpu
from benchmarks.counts.steps import empty_model, pairs
from benchmarks.counts.tally import BANDWIDTH, FLOPS
from benchmarks.synthetic import SMOLLM2
from data.errors import UserError
from data.examples import Example

_DENSE = ["qwen3-0.6b", "llama-1b", "llama-8b-lora"]
MODELS = {"host": _DENSE, "forests": ["qwen3-0.6b", "qwen3.5-0.8b", "gemma2-2b"], "traffic": _DENSE}  # of each table
_BATCHES = 4


def _row(*cells: str, is_header: bool = False) -> None:
    row = f"| {' | '.join(cells)} |"
    print(f"\n{row}\n{'|---' * len(cells)}|" if is_header else row, flush=True)


def host_table(cases: dict[str, Case], batches: list[list[Example]]) -> None:
    _row("The host's time", "Stock transformers and peft", "Without graphs", "With graphs", is_header=True)
    for name, case in cases.items():
        stock, *ours = host.host_times(case, batches).values()
        _row(name, f"{stock * 1e3:.1f} ms", *(f"{own * 1e3:.1f} ms ({own / stock:.2f}×)" for own in ours))


def forests_table(cases: dict[str, Case], batches: list[list[Example]]) -> None:
    _row("Operations", "Stock transformers", "Pairs of one length", "These forests", is_header=True)
    with fake_gpu() as gpu:
        for name, case in cases.items():
            stock = forests.stock_operations(gpu, empty_model(case.config(), case.rank), batches[0])
            given = [pairs(forests.BATCH_SIZE), *batches]
            alike, *real = forests.our_operations(gpu, empty_model(case.config(), case.rank), given)
            _row(name, f"{stock:,}", f"{alike:,}", f"{min(real):,} to {max(real):,}")


def traffic_table(cases: dict[str, Case], detail: bool) -> None:
    _row("One micro-batch", "Fused", "Matrix products", "Other traffic", "Operations", "Peak", is_header=True)
    with fake_gpu() as gpu:
        for name, fused in ((name, fused) for name in cases for fused in (False, True)):
            step = count(gpu, cases[name], fused=fused)
            tally, milliseconds = step.tally, 1000 / MICRO_BATCHES
            _row(
                f"{name}, {cases[name].tokens:,} tokens",
                "yes" if fused else "no",
                f"{tally.flops / FLOPS * milliseconds:.0f} ms",
                f"{tally.traffic.total() / BANDWIDTH * milliseconds:.1f} ms",
                f"{tally.operations.total() / MICRO_BATCHES:,.0f}",
                f"{step.peak / 1e9:.1f} GB",
            )
            if detail:
                for kind in dict((tally.traffic + tally.operations).most_common()):
                    time, calls = tally.traffic[kind] / BANDWIDTH * milliseconds, tally.operations[kind] / MICRO_BATCHES
                    print(f"    {kind:32}{time:6.1f} ms{calls:8.1f} operations")
                print("    Waits:", ", ".join(tally.waits) or "none")


def _batches(files: list[Path], tokenizer: str) -> list[list[Example]]:
    batches = forests.draw_batches(files, tokenizer, _BATCHES)
    tokens = fmean(sum(example.packed_tokens for example in batch) for batch in batches)
    kind = "real" if files else "made-up"
    print(f"{_BATCHES} batches of {forests.BATCH_SIZE} {kind} pairs, with {tokens:,.0f} tokens on average.")
    return batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--models", nargs="+", choices=CASES, help="in place of each table's own")
    parser.add_argument("--layers", type=int, help="in place of each model's own, for a quicker count")
    data = "files of pairs; none: HH under PREFTUNE_TEST_DATA, or else made-up pairs"
    parser.add_argument("--data", type=Path, nargs="+", default=forests.hh_files(), help=data)
    parser.add_argument("--tokenizer", default=SMOLLM2, help="for the pairs: a hub id, a folder or tiny")
    parser.add_argument("--detail", action="store_true", help="list the traffic's kinds of operation, and each wait")
    options = parser.parse_args()
    if "host" in options.tables and not set(options.models or []) <= set(_DENSE):
        parser.error(f"The host's time is only for {', '.join(_DENSE)}. Add --tables forests traffic.")
    cases = {
        table: {name: CASES[name].with_layers(options.layers) for name in options.models or MODELS[table]}
        for table in options.tables
    }
    torch.set_num_threads(1)  # idle threads would add their processor time
    batches = _batches(options.data, options.tokenizer) if cases.keys() - {"traffic"} else []
    if "host" in cases:
        host_table(cases["host"], batches)
    if "forests" in cases:
        forests_table(cases["forests"], batches)
    if "traffic" in cases:
        traffic_table(cases["traffic"], options.detail)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"Error: {error}")
