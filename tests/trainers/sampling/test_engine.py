"""Whole runs with sampling.engine=vllm, on the stand-in, and the keys of the engine."""

import shlex

import pytest
import torch
from transformers import AutoModelForCausalLM

from data.errors import ServerLost, UserError
from tests.support import configure
from tests.tiny import tiny_model
from tests.trainers.sampling.served import PROMPTS, ROUNDS, SMALL, on, opened, plain_model, saved
from tests.trainers.sampling.stand_in import DROP
from trainers.sampling.client import Client

VLLM = ("mode=grpo", "reward=brevity", "sampling.engine=vllm", "sampling.url=http://127.0.0.1:1")


@pytest.mark.slow
def test_rounds_on_the_server_train_on_what_the_builtin_sampler_would_sample(run, serve, held_out):
    server, greedy = serve(), ("sampling.temperature=0", "mode.processor=rs", "mode.threshold=-1", "train.lr=0.01")
    settings = (*ROUNDS, *SMALL, *greedy, held_out)
    served, own = run(*settings, *on(server), rows=PROMPTS), run(*settings, f"model.path={server.path}", rows=PROMPTS)
    completions = [[line["reply_ids"] for line in served.lines(f"rounds/{number}/samples.jsonl")] for number in (1, 2)]
    assert sorted(completions[0]) != sorted(completions[1])
    for file in ("reference_replies.jsonl", "rounds/2/samples.jsonl", "rounds/2/replies.jsonl"):
        assert served.lines(file) == own.lines(file)
    assert len(server.bodies("collective_rpc")) == 5 and not (served.folder / ".vllm").exists()


@pytest.mark.parametrize("layers", [2, 1])
def test_a_reference_is_sampled_on_the_server_if_that_can_hold_it(layers, run, serve, held_out, tmp_path):
    server, reference = serve(), plain_model(seed=1, num_hidden_layers=layers)
    settings = ("task=eval", *SMALL, held_out, "sampling.temperature=0", f"sampling.folder={tmp_path / 'both'}")
    result = run(*settings, *on(server), f"model.reference={saved(reference, tmp_path / 'reference')}", rows=PROMPTS)
    for line in result.lines("reference_replies.jsonl"):
        prompt = torch.tensor([line["prompt_ids"]])
        assert reference.generate(prompt, max_new_tokens=4)[0].tolist() == line["prompt_ids"] + line["reply_ids"]
    paths = [body["kwargs"]["weights_path"] for body in server.bodies("collective_rpc")]
    assert len(paths) == layers and all(path.startswith(str(tmp_path / "both")) for path in paths)
    assert not list((tmp_path / "both").iterdir())


def test_a_server_is_tried_for_as_long_as_the_patience_lasts(serve, tmp_path):
    server = serve()
    server.before = lambda route, body: DROP if len(server.requests) <= 3 else None  # for 0.7 s of pauses
    with pytest.raises(ServerLost, match="does not answer"), opened(tmp_path, *on(server), "sampling.patience=0.05"):
        pass
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("options", "settings", "said"),
    [
        ({"dev": False}, (), ["VLLM_SERVER_DEV_MODE is not set"]),
        (
            {"processed": False, "length": 64, "lora_rank": 8},
            ("model.lora.rank=12", "sampling.temperature=0.5"),
            ["takes 64 tokens", "gives raw_logprobs", "up to rank 8", "--enable-lora --max-lora-rank 16"],
        ),
    ],
)
def test_an_unfit_server_is_refused_before_weights_load(options, settings, said, serve, tmp_path):
    server = serve(**options)
    with pytest.raises(ServerLost) as refusal, opened(tmp_path, *on(server), *settings):
        pytest.fail("The policy has loaded.")
    assert all(words in str(refusal.value) for words in said)
    assert not server.bodies("collective_rpc")


def test_a_server_of_another_shape_is_sent_no_weights_and_tiny_gets_a_folder(serve, tmp_path):
    server = serve(saved(plain_model(num_hidden_layers=1), tmp_path / "other"), lora_rank=0)
    with (
        pytest.raises(ServerLost, match=r"num_hidden_layers is 1, not 2, and has no --enable-lora") as refusal,
        opened(tmp_path, *on(server), "model.path=tiny", "model.lora.rank=4"),
    ):
        pass
    words = shlex.split(str(refusal.value).splitlines()[-1])
    assert words[:4] == ["VLLM_SERVER_DEV_MODE=1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1", "vllm", "serve"]
    assert torch.equal(AutoModelForCausalLM.from_pretrained(words[4]).lm_head.weight, tiny_model().lm_head.weight)


def test_a_servers_key_comes_from_the_environment(serve, tmp_path, monkeypatch):
    server = serve()
    server.key = "open-sesame"
    with pytest.raises(ServerLost, match="VLLM_API_KEY"), opened(tmp_path, *on(server)):
        pass
    monkeypatch.setenv("VLLM_API_KEY", server.key)
    with opened(tmp_path, *on(server), f"sampling.url={server.url}/v1/") as session:
        assert len(session.sample()) == 8


def test_a_key_that_cannot_be_sent_is_refused_without_being_shown(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "open-sesame\nmore")
    with pytest.raises(UserError, match=r"^VLLM_API_KEY holds a space [^-]*$"):
        Client("http://127.0.0.1:1", 1, "")


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ((*VLLM, "sampling.url=null"), "needs the server's address"),
        ((*VLLM, "sampling.url=127.0.0.1:1"), "needs the server's address"),
        ((*VLLM, "sampling.url=http://127.0.0.1:port"), "needs the server's address"),
        ((*VLLM, "sampling.url='http://me:secret@127.0.0.1:1'"), "VLLM_API_KEY"),
        ((*VLLM, "sampling.colocate=true", "sampling.ahead=true"), "Choose one"),
        ((*VLLM, 'sampling.command="vllm \'serve"'), "cannot be split into words"),
        ((*VLLM, "sampling.command='A=1'"), "names no program"),
        ((*VLLM, "sampling.command='cd x && vllm serve'"), "without a shell"),
        ((*VLLM, "sampling.command='vllm serve --api-key=sesame'"), "^sampling.command holds a key(?!.*sesame)"),
        ((*VLLM, "sampling.command='HF_TOKEN=sesame vllm serve'"), "^sampling.command holds a key(?!.*sesame)"),
        (("mode=grpo", "reward=brevity", "sampling.colocate=true"), "sampling.colocate has no effect"),
        ((*VLLM, "sampling.top_p=0.9"), "over the nucleus"),
        ((*VLLM, "sampling.temperature=0.001"), "from 0.01 to 2"),
        ((*VLLM, "sampling.temperature=2.5"), "from 0.01 to 2"),
        ((*VLLM, "sampling.merge_lora=true"), "without adapters"),
        ((*VLLM, "mode=iterative", "sampling.ahead=true"), "it is for grpo"),
        ((*VLLM, "sampling.engine=builtin"), "sampling.url has no effect"),
        (("mode=grpo", "reward=brevity", "sampling.ahead=true"), "sampling.ahead has no effect"),
    ],
)
def test_settings_that_do_not_go_with_the_engine_are_refused(settings, said):
    with pytest.raises(UserError, match=said):
        configure(*settings)
