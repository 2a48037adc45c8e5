"""Running the product as a user does, and small data to run it on."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from pipeline.config.conversion import finalize, resolved
from pipeline.continuing import with_continued_run
from pipeline.job import run_task
from pipeline.runs.run import open_run
from pipeline.runs.stored import read_lines
from tests.harness.configs import compose_quickly
from tests.harness.forks import Server
from trainers.distributed.ranks import join_ranks

ROOT = Path(__file__).parent.parent
REWARDS = ROOT / "tests" / "rewards.py"
PIP = [sys.executable, "-m", "pip", "--quiet"]
COSTS = ("train/tokens_per_second", "train/memory_gb")
WORDS = ["red", "fox", "river", "stone", "quiet", "lamp", "seven", "north", "glass", "under", "maple"]


def configure(*overrides):
    return finalize(with_continued_run(resolved(compose_quickly(overrides), overrides)))


@dataclass
class Result:
    folder: Path

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    def lines(self, name="metrics.jsonl"):
        """A file's lines, without the metrics that differ between two runs of one command."""
        return [{key: line[key] for key in line if key not in COSTS} for line in read_lines(self.folder / name)]

    def curve(self, name="train/loss"):
        return [line[name] for line in self.lines() if name in line]

    def weights(self):
        return load_file(self.folder / "model" / "model.safetensors")


def plainly(overrides):
    """Most expectations are worked out for plain text and one pass. A single run that names `data=local` gets those."""
    if "data=local" not in overrides or "-m" in overrides:
        return overrides
    one_pass = ["train.epochs=1"] * (not any(str(item).startswith("continue_from") for item in overrides))
    return ("data.sources.local.chat=false", *one_pass, *overrides)


def run_in_process(folder, *overrides, as_typed=False):
    config = configure(f"run_dir={folder}", *(overrides if as_typed else plainly(overrides)))
    with open_run(config, folder, join_ranks()) as run:
        run_task(run)
    return Result(folder)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def phrase(seed, words):
    return " ".join(WORDS[(seed * 7 + at * (seed % 5 + 1)) % len(WORDS)] for at in range(words))


def pair_rows(count):
    """Of uneven lengths, so that micro-batches and ranks are unevenly filled."""
    return [
        {
            "prompt": f"{at}. {phrase(at, 1 + at * 5 % 13)}?",
            "chosen": f" Yes, {phrase(at + 1, 1 + at % 4)}.",
            "rejected": f" No, {phrase(at + 2, 1 + at * 3 % 7)}.",
        }
        for at in range(count)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def plain_log_prob(model, prompt, response, mask=None):
    """The oracle: one sequence alone through the model's own forward pass."""
    ids = torch.tensor([prompt + response], device=model.device)
    log_probs = model(input_ids=ids).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
    picked = log_probs[range(len(response)), response]
    return picked.sum() if mask is None else picked[torch.tensor(mask)].sum()


def build_wheel(folder):
    subprocess.run([*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def command(*arguments, ranks=1, launcher=(), script=ROOT / "train.py"):
    arguments = plainly(arguments) if script == ROOT / "train.py" else arguments
    if ranks == 1:
        return [sys.executable, str(script), *arguments]
    launcher = launcher or ["--num_machines", "1", "--main_process_port", str(free_port())]
    return [
        *(sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", str(ranks)),
        *("--mixed_precision", "no", "--dynamo_backend", "no", "--main_process_ip", "127.0.0.1", *launcher),
        *(str(script), *arguments),
    ]


def environment(**extra):
    """For subprocesses: on this checkout, on the CPU, on loopback, and without the hub."""
    cpu = {"ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return (
        os.environ
        | cpu
        | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "COLUMNS": "200", "WANDB_ERROR_REPORTING": "false"}
        | {"PYTHONPATH": str(ROOT)}
        | extra
    )


FORKS = Server(environment())


def launch(cwd, *arguments, ranks=1, check=True, script=ROOT / "train.py", fresh=False, **env):
    """Run a script to its end, in forks. `fresh` asks for new interpreters, which import and shut down for real."""
    line = command(*arguments, ranks=ranks, script=script)
    env = environment(**{"XDG_CACHE_HOME": str(cwd / "cache")} | env)
    if fresh or not FORKS.suits(env):
        done = subprocess.run(line, cwd=cwd, env=env, capture_output=True, text=True, timeout=400)
    else:
        with FORKS.start(line, cwd, env) as fork:
            done = fork.wait(400)
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done
