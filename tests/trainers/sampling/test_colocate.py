"""Where the server runs: asleep on the trainer's GPU, on another GPU, or on another machine."""

import re
import shlex
from dataclasses import replace
from itertools import pairwise

import pytest

from data.episodes import ModelInput
from data.errors import ServerLost, UserError
from pipeline.rollouts import placement
from pipeline.rollouts.placement import placed
from pipeline.setup import memory, models
from tests.trainers.sampling.served import PROMPTS, SMALL, asleep_in_steps, on, opened, plain_model, saved
from trainers.memory.devices import named_gpus
from trainers.sampling import vllm
from trainers.sampling.sampler import SampleRequest

COLOCATE, LORA = "sampling.colocate=true", "model.lora.rank=4"
GRPO = ("mode=grpo", *SMALL, "mode.samples=3", "train.batch_size=2", "train.max_steps=2", "train.log_every=1")


def test_a_colocated_server_is_awake_only_to_sample(run, serve, held_out, monkeypatch):
    server, load, asleep_in_loading = serve(), models.LoadedModel, []

    def watched_load(*arguments, **options):
        asleep_in_loading.append(not server.awake.is_set())
        return load(*arguments, **options)

    monkeypatch.setattr(models, "LoadedModel", watched_load)
    monkeypatch.setattr(vllm, "free_memory", lambda: server.requests.append(("free", {})))
    asleep = asleep_in_steps(monkeypatch, server.url)
    result = run(*GRPO, *on(server), COLOCATE, held_out, "train.lr=0.01", rows=PROMPTS)
    assert asleep == [True] * 2 and set(asleep_in_loading) == {True} and not server.awake.is_set()
    letters = {"sleep": "s", "free": "f", "wake_up": "w", "collective_rpc": "l", "completions": "c"}
    # The reference's evaluation, two steps and the last evaluation.
    assert re.fullmatch("s(fwlwc+s){4}", "".join(letters.get(route, "") for route, _ in server.requests))
    assert {body["level"] for body in server.bodies("sleep")} == {"2"}
    assert max(result.curve("train/sampling/sampling_logp_difference/max")) < 1e-4


@pytest.mark.parametrize("found_asleep", [False, True])
def test_an_adapters_base_survives_the_runs_sleep_and_is_reloaded_after_anothers(found_asleep, serve, tmp_path):
    server = serve()
    if found_asleep:
        server.answer("sleep", {"level": "2"})
    with opened(tmp_path, *on(server), COLOCATE, LORA, "sampling.max_new_tokens=1") as session:
        for _ in range(2):
            session.update()
            assert session.error(episodes := session.sample()) < 1e-4 and not server.awake.is_set()
        request = SampleRequest(ModelInput(session.prompts[0].ids), 2, [session.run.config.seed, 0, 0, 0])
        assert session.rollouts.server.submit([request])() == [[episode.turns[0] for episode in episodes[:2]]]
    assert len(server.bodies("collective_rpc")) == found_asleep and not server.awake.is_set()


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"may_sleep": False}, r"has no --enable-sleep-mode.* --enable-sleep-mode$"),
        ({"version": "0.15.1"}, r"is vLLM 0\.15\.1, and the run needs 0\.16 or later"),
    ],
)
def test_a_server_that_cannot_sleep_or_is_too_old_is_refused(changes, said, serve, tmp_path):
    vars(server := serve()).update(changes)
    with pytest.raises(ServerLost, match=f"(?s){said}"), opened(tmp_path, *on(server), COLOCATE):
        pytest.fail("The policy has loaded.")


def printed(serving):
    words = shlex.split(serving.command)
    return dict(word.split("=") for word in words if "=" in word) | dict(pairwise(words))


def test_the_command_names_a_gpu_that_training_leaves_and_an_address_that_the_run_can_reach(
    serve, tmp_path, monkeypatch
):
    with opened(tmp_path, *on(serve())) as session:

        def command(gpus, url="http://localhost:1", own=None):
            monkeypatch.setattr(placement, "_gpus", lambda run: gpus)
            session.run.config.sampling.command = own
            return printed(placed(replace(session.rollouts.server.serving, url=url), session.run, None))

        assert command(["4", "6", "7"]).items() >= {"CUDA_VISIBLE_DEVICES": "6,7", "--host": "127.0.0.1"}.items()
        assert command(["0"])["CUDA_VISIBLE_DEVICES"] == "ANOTHER_GPU"
        assert command(["0"], own="CUDA_VISIBLE_DEVICES=3 vllm serve")["CUDA_VISIBLE_DEVICES"] == "3"
        assert "CUDA_VISIBLE_DEVICES" not in command(["0"], own="vllm serve --gpu-memory-utilization 0.2")
        remote = command(["0"], "http://sampler.invalid:81")
        assert (remote["--host"], remote["--port"]) == (
            "sampler.invalid",
            "81",
        ) and "CUDA_VISIBLE_DEVICES" not in remote


def test_a_policy_in_fp16_gets_a_server_in_fp16(serve, tmp_path):
    """On a GPU, vLLM takes no adapter in fp32."""
    settings = (*on(serve(lora_rank=None)), LORA, "train.precision=fp16")
    with pytest.raises(ServerLost, match=" --dtype float16 "), opened(tmp_path, *settings):
        pass


def test_the_run_does_not_start_a_server_on_a_gpu_that_it_trains_on(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "_gpus", lambda run: ["0"])
    with (
        pytest.raises(UserError, match=r"Set sampling\.colocate=true"),
        opened(tmp_path, "model=tiny", "sampling.engine=vllm", "sampling.command='true serve'"),
    ):
        pass


def test_a_colocated_server_gets_the_memory_that_the_trainer_leaves(serve, tmp_path, monkeypatch):
    """Of 8.0 billion weights, the trainer keeps 12 bytes each with AdamW, or 2 under LoRA. vLLM holds 2 more."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    config = plain_model().config
    config.update(sizes | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "dtype": "bfloat16"})
    server, large = serve(), saved(config, tmp_path / "large")
    monkeypatch.setattr(placement, "_gpus", lambda run: ["0"])
    monkeypatch.setattr(memory, "this_device", lambda *arguments: named_gpus(1, 80))
    settings = (*on(server), f"model.path={large}", COLOCATE, "train.precision=bf16")
    with pytest.raises(UserError, match=r"keeps about 9\d\.\d GB .* vLLM's 16\.1 GB"), opened(tmp_path, *settings):
        pass
    with pytest.raises(ServerLost, match="takes up to 100% of the GPU") as refusal, opened(tmp_path, *settings, LORA):
        pass
    share = float(re.search(r"--gpu-memory-utilization (\S+)", str(refusal.value))[1])
    assert 0.6 < share <= (80 - 16.1 - 8) / 80 and "CUDA_VISIBLE_DEVICES=0 " in str(refusal.value)
    with pytest.raises(ServerLost, match="takes up to 100%"), opened(tmp_path, *settings, "task=eval"):  # no optimizer
        pass
    # On two GPUs, DDP also keeps its buckets, of 4 bytes a weight.
    monkeypatch.setattr(memory, "this_device", lambda *arguments: named_gpus(2, 141))
    with pytest.raises(UserError, match=r"keeps about 13\d\.\d GB"), opened(tmp_path, *settings):
        pass
