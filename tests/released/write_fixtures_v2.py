"""Writes v2/, which holds what commit eebfed9 stores: PYTHONPATH=CHECKOUT python write_fixtures_v2.py FOLDER.

It runs against a checkout of that commit only, and the files are never written again. Most runs leave to that
commit's defaults what later releases choose otherwise.
"""

import json
import os
import shutil
import signal
import sys
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

USUAL = ["model.path=base", "cache_dir=cache", "train.precision=fp32", "train.batch_size=4", "train.keep_checkpoints=1"]
PAIRS = ["data=local", "data.path=pairs.jsonl"]
FAST = "train.lr=1e-3"
# Each run's settings, and the step in which it is interrupted.
RUNS = {
    "defaults": ([*PAIRS, "data.max_examples=23"], 2),
    "chats": (["mode=sft", "data=local", "data.path=chats.jsonl", "data.max_length=90", FAST, "train.epochs=2"], 3),
    "columns": (["data=local", "data.path=columns.jsonl", FAST, "train.epochs=2"], 3),
    "kto": (["mode=kto", "data=local", "data.path=votes.jsonl", FAST], 2),
    "grpo": (["mode=grpo", *PAIRS, "data.max_examples=10", "reward=brevity", "mode.samples=2", "train.epochs=2"], 3),
    "staged": (["stages=[sft,dpo]", *PAIRS, "data.max_examples=14", FAST], 5),
    "best": ([*PAIRS, "data.max_examples=18", FAST, "train.keep_best=true", "train.eval_every=1"], 3),
    "qlora": ([*PAIRS, "data.max_examples=14", FAST, "model.lora.rank=2", "model.quantization=int8"], 2),
    "reward": (["mode=reward", *PAIRS, "data.max_examples=14", FAST], 2),
    "rows": (["mode=sft", FAST], 2),
    "finished": ([*PAIRS, "data.max_examples=14", FAST, "train.keep_best=true", "train.eval_every=1"], None),
}


def write_inputs(support):
    shutil.copytree(Path(__file__).with_name("v1") / "base", "base")
    pairs = support.pair_rows(60)
    support.write_rows(Path("pairs.jsonl"), pairs)
    votes = [
        {"prompt": row["prompt"], "completion": row["chosen"], "label": at % 4 > 0} for at, row in enumerate(pairs)
    ]
    support.write_rows(Path("votes.jsonl"), votes[:19])
    support.write_rows(Path("columns.jsonl"), [row | {"system_prompt": "Be brief."} for row in pairs[:10]])

    def exchange(row):
        reply = {"role": "assistant", "content": row["chosen"].strip(), "reasoning_content": row["rejected"].strip()}
        return [{"role": "user", "content": row["prompt"][:20]}, reply]

    chats = [{"messages": [turn for row in pairs[at : at + 4] for turn in exchange(row)]} for at in range(10)]
    support.write_rows(Path("chats.jsonl"), chats)
    return pairs[:14]


def train(folder, overrides, rows, stop=None):
    steps = []

    def stopping(queue):
        def queued(*arguments):
            steps.append(None)
            if len(steps) == stop:
                os.kill(os.getpid(), signal.SIGINT)
            return queue(*arguments)

        return queued

    loops = import_module("trainers.training.loop").Trainer, import_module("trainers.training.group_loop").GroupTrainer
    with ExitStack() as patches, suppress(KeyboardInterrupt):
        for loop in loops:
            patches.enter_context(patch.object(loop, "queue", stopping(loop.queue)))
        import_module("preftune").train(*overrides, data=rows, run_dir=folder)


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    os.environ["XDG_DATA_HOME"] = str(Path("home").resolve())
    rows = write_inputs(import_module("tests.support"))
    for name, (overrides, stop) in RUNS.items():
        given = [*USUAL, *overrides], rows if name == "rows" else None
        train(Path("runs", name), *given, stop)
        train(whole := Path("scratch", name), *given)
        (expected := Path("expected", name)).mkdir(parents=True)
        for file in ("metrics.jsonl", "best/model.safetensors" if name == "best" else "model/model.safetensors"):
            shutil.copy(whole / ("dpo" if name == "staged" else "") / file, expected)
    Path("commands.json").write_text(json.dumps({name: USUAL + run[0] for name, run in RUNS.items()}, indent=1) + "\n")
    shutil.rmtree("scratch")
    for file in filter(Path.is_file, list(Path().rglob("*"))):
        if file.name in ("report.html", "log.txt"):
            file.unlink()
        elif file.suffix in (".json", ".yaml", ".md") and "checkpoints" not in file.parts and "cache" not in file.parts:
            file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))  # stored rows are named in full


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
