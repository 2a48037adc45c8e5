"""QLoRA on a real model, from its first step through a kill to the saved model."""

import math
import os
import signal
import time
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM

from tests.data.samples import SMOL
from tests.support import FORKS, Result, command, environment, launch, pair_rows, write_rows
from tests.trainers.models.test_published import assert_scores_as_trained, held_out


@pytest.mark.hub
@pytest.mark.slow
def test_qlora_dpo_of_smollm2_starts_at_ln_2_survives_a_kill_and_saves_what_it_trained(tmp_path):
    names = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    (source,) = {Path(hf_hub_download(SMOL, name)).parent for name in names}  # as its processes are offline
    pairs, result = write_rows(tmp_path / "pairs.jsonl", pair_rows(3)), Result(tmp_path / "run")
    settings = [f"model.path={source}", "model.quantization=nf4", "model.lora.rank=4", "mode=dpo", "data=local"]
    settings += [f"data.path={pairs}", *held_out(pairs), "train.batch_size=1", "train.max_steps=3"]
    settings += ["train.lr=1e-3", "train.warmup_steps=0", "train.save_every=1", "train.show_replies=0"]
    settings += ["train.precision=fp32", f"run_dir={result.folder}", f"cache_dir={tmp_path / 'cache'}"]
    with FORKS.start(command(*settings), tmp_path, environment()) as fork:
        while not (result.folder / "checkpoints" / "step-1").exists():
            assert fork.process.is_alive(), fork.wait(0).stderr
            time.sleep(0.05)
        os.kill(fork.process.pid, signal.SIGKILL)
        assert fork.wait(60).returncode == -signal.SIGKILL
    assert not (result.folder / "model").exists()
    first = result.lines()
    launch(tmp_path, *settings)
    assert result.summary["status"] == "finished" and len(result.curve()) == 3
    assert result.lines()[:2] == first[:2]  # with their times, so the first step was not done again
    assert result.curve()[0] == pytest.approx(math.log(2), abs=1e-5)
    assert_scores_as_trained(AutoModelForCausalLM.from_pretrained(result.folder / "model"), result)
