"""What the tests of vLLM share: a model to serve, the real server, and a run that is opened as far as its policy."""

import os
import shlex
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx
import torch
from transformers import AutoModelForCausalLM

from data.episodes import Prompt
from pipeline.rollouts.rollouts import Rollouts, prepare_rollouts
from pipeline.runs.run import Run, open_run
from pipeline.setup.models import load_model
from tests.support import configure, free_port, write_rows
from trainers.distributed.ranks import join_ranks
from trainers.models import tiny
from trainers.models.roles import policy_files
from trainers.scoring.loaded import LoadedModel
from trainers.training.token_trainer import TokenTrainer

PROMPTS = [{"prompt": prompt} for prompt in ("One", "Two?", "And three, at some length", "4")]
ROUNDS = ("mode=iterative", "mode.rounds=2", "mode.prompts=4", "mode.samples=3", "train.batch_size=2")
SMALL = ("sampling.max_new_tokens=4", "data.max_length=256", "reward=function", "reward.function=tests.rewards:letters")
ASKED_TO_STOP = list(range(100, 180))  # by the generation config below


def lower_case(prompts, replies):
    """A reward that can be learned: a tenth of the tiny model's tokens are such letters."""
    return [sum("a" <= letter <= "z" for letter in reply) / max(len(reply), 1) for reply in replies]


def saved(model, folder):
    model.save_pretrained(folder)
    tiny.tiny_tokenizer().save_pretrained(folder)
    return folder


def plain_model(seed=0, **changes):
    """The tiny model, with weights that are large enough for every one of them to matter."""
    config = tiny.tiny_config()
    config.update(changes | {"initializer_range": 0.1})
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config).eval()


def opinionated_model():
    """The same, with a generation config that a server would follow."""
    model = plain_model()
    model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=3.0, eos_token_id=[2, *ASKED_TO_STOP])
    return model


@torch.no_grad()
def token_log_probs(model, prompt, reply, temperature=1.0):
    """The oracle: one sequence through the model's own forward pass."""
    logits = model(input_ids=torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].float()
    return (logits / temperature).log_softmax(1)[range(len(reply)), reply].tolist()


def on(server):
    return "sampling.engine=vllm", f"sampling.url={server.url}", f"model.path={server.path}", "sampling.patience=20"


@dataclass
class Opened:
    run: Run
    rollouts: Rollouts
    policy: LoadedModel
    prompts: list[Prompt]

    def sample(self, count=2, stream=0):
        return self.rollouts.sample(self.policy, self.prompts, count, (0, stream))

    def start(self, count=2, stream=0):
        return self.rollouts.submit(self.policy, self.prompts, count, (0, stream))

    @torch.no_grad()
    def update(self, size=0.02):
        """Change every trained weight, as a step does."""
        for weight in self.policy.scorer.model.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight) * size)

    def error(self, rollouts):
        """The most that the server's log-probability of a token is from that of the policy's own forward pass."""
        temperature = self.run.config.sampling.temperature
        with self.policy.scorer.plain() as model:
            own = [token_log_probs(model, r.prompt_ids, r.completion_ids, temperature) for r in rollouts]
        pairs = zip(own, rollouts, strict=True)
        return max(abs(a - b) for ours, rollout in pairs for a, b in zip(ours, rollout.logprobs, strict=True))


def grpo_config(folder, *overrides):
    rows = write_rows(folder / "prompts.jsonl", PROMPTS)
    data = (
        "data=local",
        f"data.path={rows}",
        "data.eval_fraction=0",
        "data.chat=false",
        f"cache_dir={folder / 'cache'}",
    )
    return configure("mode=grpo", *data, *SMALL, "train.batch_size=2", "train.precision=fp32", *overrides)


@contextmanager
def opened(folder, *overrides):
    """A GRPO run, from the moment that its policy has loaded."""
    with open_run(grpo_config(folder, *overrides), folder / "run", join_ranks()) as run:
        data, rollouts, _ = prepare_rollouts(run)
        yield Opened(
            run,
            rollouts,
            load_model(run, data.vocabulary, policy_files(run.config))[0],
            [Prompt.from_row(row) for row in data.train.table],
        )


def asleep_in_steps(monkeypatch, url):
    """A list that gets, for each training step, whether the server is asleep as it begins."""
    found, queue = [], TokenTrainer.queue

    def watched(*arguments):
        found.append(httpx.get(f"{url}/is_sleeping", trust_env=False).json()["is_sleeping"])
        return queue(*arguments)

    monkeypatch.setattr(TokenTrainer, "queue", watched)
    return found


class RealServer:
    """vLLM itself, through the test data's script, which sets the same variables as the printed command."""

    def __init__(self, script, path, log):
        self.script, self.path, self.log, self.port = script, str(path), log, free_port()
        self.url, self.process = f"http://127.0.0.1:{self.port}", None

    def start(self, command, *flags):
        words = shlex.split(command)
        model, *printed = words[words.index("serve") + 1 :]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [self.script, model, str(self.port), *printed, *flags],
                stdout=log,
                stderr=log,
                env=os.environ | {"HF_HUB_OFFLINE": "1"},
                start_new_session=True,
            )

    def wait(self):
        deadline = time.monotonic() + 900  # its first start installs it
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health", trust_env=False).is_success:
                    return
            time.sleep(0.5)
        raise AssertionError(self.log.read_text()[-4000:])

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
