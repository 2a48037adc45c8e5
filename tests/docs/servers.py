"""Stand-ins on loopback for the servers that the docs' commands name: a judge, vLLM and the hub."""

import shlex
import sys
from contextlib import contextmanager
from dataclasses import dataclass

from tests.pipeline.tasks import hub_stand_in
from tests.trainers.rewards import stand_in as judge_stand_in
from tests.trainers.sampling import relay
from tests.trainers.sampling.stand_in import StandIn


@dataclass
class Servers:
    replaced: dict  # the words of a command that name a server, and those for its stand-in
    uploading: dict  # the environment of a command that uploads


@contextmanager
def serving(model, home, monkeypatch):
    vllm = StandIn(model)
    try:
        with judge_stand_in.serving(monkeypatch) as judge, hub_stand_in.serving() as hub:
            command = shlex.join([sys.executable, "-S", relay.__file__, vllm.url.rpartition(":")[2], "serve"])
            replaced = {
                "reward.url=http://127.0.0.1:8000/v1": f"reward.url={judge.url}",
                "reward.model=NAME": f"reward.model={judge_stand_in.MODEL}",
                "sampling.command=~/vllm-env/bin/vllm serve": f"sampling.command={command}",
            }
            uploading = {"HF_ENDPOINT": hub.url, "HF_TOKEN": hub_stand_in.TOKEN, "HF_HOME": str(home)}
            yield Servers(replaced, uploading | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"})
    finally:
        vllm.stop()
