"""Each mode's curve and final weights, which a refactoring must keep.

`OMP_NUM_THREADS=1 python -m tests.released.pins` records pins.json again, after a change that is meant to alter them.
"""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import preftune
from tests.support import REWARDS, Result, pair_rows, write_rows

PINS = Path(__file__).with_name("pins.json")
USUAL = ["model=tiny", "train.lr=1e-3", "train.precision=fp32", "train.batch_size=4", "train.epochs=1"]
USUAL += ["data.sources.local.chat=false", "data.eval_fraction=0.2", "sampling.max_new_tokens=6"]
SAMPLED = ["reward=function", f"reward.function={REWARDS}:letters"]
GRPO = ["mode=grpo", *SAMPLED, "mode.samples=3", "train.max_steps=3"]
ROUNDS = ["mode=iterative", *SAMPLED, "mode.rounds=2", "mode.prompts=5", "mode.samples=3"]
CASES = {
    "sft": ["mode=sft", "train.eval_every=2"],
    "dpo": ["mode=dpo", "mode.sft_weight=0.5", "train.keep_best=true"],
    "simpo-lora": ["mode=dpo", "mode.loss=simpo", "model.lora.rank=2"],
    "kto": ["mode=kto"],
    "reward": ["mode=reward"],
    "stages": ["stages=[sft,dpo]"],
    "grpo": GRPO,
    "grpo-updates-lora": [*GRPO, "mode.updates=2", "mode.beta=0.1", "model.lora.rank=2"],
    "rloo": [*GRPO, "mode.loss=rloo", "mode.beta=0.1"],
    "gspo-exact-kl": [*GRPO, "mode.loss=gspo", "mode.beta=0.1", "mode.kl=exact"],
    "iterative": ROUNDS,
    "iterative-ranked": [*ROUNDS, "mode.processor=ranked", "mode.reference=previous"],
    "iterative-labels": [*ROUNDS, "mode.processor=labels"],
    "iterative-rs": [*ROUNDS, "mode.processor=rs"],
    "iterative-csft": [*ROUNDS, "mode.processor=csft"],
}
CONTINUED = ("kto", "grpo-updates-lora", "iterative-csft")


def arithmetic():
    """Identifies how this machine rounds. Results are bit-identical only where it is the same."""
    values = torch.randn(96, 96, generator=torch.Generator().manual_seed(0))
    rounded = hashlib.sha256((values @ values).log_softmax(1).exp().numpy().tobytes()).hexdigest()[:16]
    libraries = [version(name) for name in ("torch", "transformers", "peft")]
    return [*libraries, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads(), rounded]


def without_ties(lines):
    """Where the policy still equals its reference, a step's accuracy is the sign of the processor's rounding errors."""

    def is_tie(line):
        return all(abs(line.get(f"train/rewards/{side}", 0)) < 1e-5 for side in ("chosen", "rejected"))

    return [{key: line[key] for key in line if key != "train/rewards/accuracies" or not is_tie(line)} for line in lines]


def train(name, folder):
    """The results of a case, and of a run that continues it if it has one."""
    folder.mkdir(exist_ok=True)
    rows, cache = write_rows(folder / "pairs.jsonl", pair_rows(18)), f"cache_dir={folder / 'cache'}"
    runs = [preftune.train(*USUAL, *CASES[name], cache, data=rows, run_dir=folder / "first")]
    if name in CONTINUED:
        runs.append(preftune.train(f"continue_from={runs[0].folder}", cache, run_dir=folder / "continued"))
    return [_results(Result(run.model_path.parent)) for run in runs]


def _results(run):
    weights = torch.cat([weight.flatten() for _, weight in sorted(run.weights().items())])
    directions = torch.randn(4, len(weights), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    digest = hashlib.sha256(weights.numpy().tobytes()).hexdigest()
    return {"metrics": run.lines(), "weights": digest, "projections": (directions @ weights.double()).tolist()}


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        pins = {"arithmetic": arithmetic()} | {name: train(name, Path(scratch, name)) for name in CASES}
    PINS.write_text("{\n" + ",\n".join(f'"{name}": {json.dumps(pin)}' for name, pin in pins.items()) + "\n}\n")
