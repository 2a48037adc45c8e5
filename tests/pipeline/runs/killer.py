"""Starts a run again and again, and kills it at random moments: killer.py KILLS STEPS RUN_DIR OVERRIDES...

Each attempt is a fork of this process, so that the imports are paid once. Prints what it did as JSON.
"""

import gc
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))

import transformers.models.llama.modeling_llama  # noqa: F401

import train
from pipeline.rollouts.rollouts import TRAINING, Rollouts


def start(folder, overrides, sample_log):
    if pid := os.fork():
        return pid
    os.dup2(2, 1)
    sample = Rollouts.sample

    def recorded(self, model, prompts, count, stream, *rest):
        if stream[0] == TRAINING:
            with sample_log.open("a") as log:
                log.write(f"{(folder / 'rounds' / str(stream[1]) / 'samples.jsonl').exists()}\n")
        return sample(self, model, prompts, count, stream, *rest)

    Rollouts.sample = recorded
    sys.argv = ["train.py", f"run_dir={folder}", *overrides]
    try:
        train.main()
    except BaseException:
        os._exit(1)
    os._exit(0)


def wait_until(condition, pid):
    while not condition():
        assert os.waitpid(pid, os.WNOHANG) == (0, 0), "the run ended before it could be killed"
        time.sleep(0.0005)


def changed(path):
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return 0


def main(kills, steps, folder, overrides):
    chance, during_save, sample_log = random.Random(0), 0, folder.with_name("sample_log.log")
    metrics, saving = folder / "metrics.jsonl", folder / "checkpoints" / ".saving"
    for number, step in enumerate(sorted(chance.randrange(1, steps - 8) for _ in range(kills))):
        begun, pid = time.time_ns(), start(folder, overrides, sample_log)
        if number % 5 == 0:  # while it starts up, or rolls back to a checkpoint
            time.sleep(chance.uniform(0, 0.5))
        else:
            wait_until(lambda: changed(metrics) > begun and metrics.read_text().count("\n") >= step, pid)  # noqa: B023
            if number % 2:
                wait_until(lambda: changed(saving / "__0_0.distcp") > begun, pid)  # noqa: B023
            time.sleep(chance.uniform(0, 0.003 if number % 2 else 0.03))
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        during_save += changed(saving) > begun
    status = os.waitpid(start(folder, overrides, sample_log), 0)[1]
    resampled = sample_log.read_text().count("True") if sample_log.exists() else 0
    print(json.dumps({"status": status, "during_save": during_save, "resampled": resampled}))


if __name__ == "__main__":
    gc.freeze()  # or each fork's first collection would copy all that was imported
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])
