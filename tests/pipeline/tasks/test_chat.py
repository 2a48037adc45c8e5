"""`task=chat`, against transformers' `generate`."""

import io
import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from data.errors import UserError
from pipeline.process.console import printable
from pipeline.process.launch import Interrupted, interrupt_on_signals
from pipeline.tasks.chat import chat
from tests.data.samples import assistant, system, user
from tests.support import ROOT, command, configure, environment, snapshot
from trainers.distributed.ranks import join_ranks
from trainers.models.tiny import tiny_tokenizer
from trainers.sampling.engine import SamplingEngine

RELEASED = ROOT / "tests" / "released" / "v1"
BASE, PLAIN_RUN = RELEASED / "base", RELEASED / "runs" / "finished"
GREEDY = ("sampling.temperature=0", "sampling.max_new_tokens=8")
TALKS = [{"messages": [user(f"Is {count} odd?"), assistant("Perhaps.")]} for count in range(8)]


@pytest.fixture
def talk(monkeypatch, capsys):
    """Chats in this process, and returns what went to the standard output and to the standard error."""

    def start(text, *overrides, terminal=False):
        stdin = io.TextIOWrapper(io.BytesIO(text if isinstance(text, bytes) else text.encode()), encoding="utf-8")
        stdin.isatty = lambda: terminal
        monkeypatch.setattr(sys, "stdin", stdin)
        capsys.readouterr()
        with interrupt_on_signals():
            chat(configure("task=chat", "train.precision=fp32", *overrides), join_ranks())
        return capsys.readouterr()

    return start


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that a model with the tiny tokenizer is given."""
    seen, stream = [], SamplingEngine.stream

    def watched(self, turn, *rest):
        seen.append(tiny_tokenizer().decode(turn.input.ids))
        stream(self, turn, *rest)

    monkeypatch.setattr(SamplingEngine, "stream", watched)
    return seen


def script(monkeypatch, text, after_each=lambda: None):
    """Make every model draw this text, byte by byte, and then its end token."""
    ids = iter(tiny_tokenizer()(text + "<|end|>", add_special_tokens=False)["input_ids"] * 9)

    def draw(self, logits, noise):
        after_each()
        return torch.tensor([next(ids)]), torch.zeros(1)

    monkeypatch.setattr(SamplingEngine, "_sample_tokens", draw)


def generated(folder, questions, turns=(), tokens=8):
    """The greedy replies of plain transformers, in one conversation."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    turns = list(turns)
    for question in questions:
        turns.append(user(question))
        given = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        ids = model.generate(**given, do_sample=False, max_new_tokens=tokens)[0, given["input_ids"].shape[1] :]
        turns.append(assistant(tokenizer.decode(ids, skip_special_tokens=True)))
        yield printable(turns[-1]["content"]) + "\n"


def test_policy_and_reference_each_reply_as_generate_does_in_a_conversation_of_their_own(run, talk, prompts):
    trained = run("mode=sft", "train.epochs=3", "train.lr=1e-2", f"model.path={BASE}", "data.max_length=64", rows=TALKS)
    before, questions = snapshot(trained.folder), ["Why?", "And ö?", "So?"]
    lines = "\n".join(["/system Be brief.", *questions])
    out, err = talk(lines, f"run_dir={trained.folder}", f"model.reference={BASE}", *GREEDY)
    ours, theirs = (list(generated(f, questions, [system("Be brief.")])) for f in (trained.folder / "model", BASE))
    assert out == "".join(f"policy: {a}reference: {b}" for a, b in zip(ours, theirs, strict=True))
    assert ours[0] != theirs[0] and prompts[2] != prompts[3] and "Why?" in prompts[-1]
    assert "[truncated at sampling.max_new_tokens=8]" in err and snapshot(trained.folder) == before


@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_an_adapter_and_its_run_reply_as_the_merged_model(run, talk, quantization):
    settings = ("mode=sft", "model.lora.rank=4", f"model.quantization={quantization}", "train.lr=3e-2")
    folder = run(*settings, "train.epochs=2", rows=TALKS).folder
    (expected,) = generated(folder / "model", ["Why?"])
    assert talk("Why?", f"model.path={folder / 'adapter'}", *GREEDY).out == expected
    out, err = talk("Why?", "model=tiny", *settings, f"run_dir={folder}", *GREEDY)  # the run's own command
    assert out == expected and f"Its model is {folder / ('model' if quantization == 'none' else 'adapter')}" in err
    assert talk("Why?", "model=tiny", *GREEDY).out != expected


@pytest.mark.parametrize("part", ["", "model"])
def test_a_released_run_of_plain_text_gets_plain_text_unless_told_otherwise(talk, prompts, part):
    assert "data.chat=true" in talk("A\nB\n", f"model.path={PLAIN_RUN / part}", *GREEDY).err
    talk("A\n", f"model.path={PLAIN_RUN / part}", "data.chat=true", *GREEDY)
    assert prompts == ["<|begin|>A", "<|begin|>B", "<|begin|><|user|>A<|end|><|assistant|>"]


@pytest.mark.parametrize(
    ("overrides", "rows", "seen"),
    [
        (("data.sources.local.chat=true",), None, "<|begin|><|user|>A<|end|><|assistant|>"),
        (("data.chat=false",), None, "<|begin|>A"),
        (("data.chat=true",), None, "<|begin|><|user|>A<|end|><|assistant|>"),
        (
            ("data.chat=false",),
            [{"prompt": [user("Q")], "chosen": "Y", "rejected": "N"}] * 8,
            "<|begin|>\n\nHuman: A\n\nAssistant:",
        ),
        (("data.chat=false", "mode=sft"), TALKS, "<|begin|>\n\nHuman: A\n\nAssistant:"),
    ],
)
def test_a_question_takes_the_form_of_the_runs_prompts(run, talk, prompts, overrides, rows, seen):
    talk("A", f"run_dir={run(*overrides, 'train.max_steps=1', rows=rows).folder}", *GREEDY)
    assert prompts == [seen]


def test_the_runs_template_and_its_options_hold_unless_others_are_given(run, talk, prompts, tmp_path):
    (file := tmp_path / "t.jinja").write_text("{{ mood }}{{ tone }}" + tiny_tokenizer().chat_template)
    options = ("+data.template_options.mood=glad", "+data.template_options.tone=low")
    folder = run("mode=sft", f"data.template={file}", *options, rows=TALKS).folder
    file.unlink()
    talk("A", f"model.path={folder / 'model'}", *GREEDY)
    talk("A", f"model.path={folder}", "+data.template_options.mood=sad", *GREEDY)
    assert [prompt.partition("<")[0] for prompt in prompts] == ["gladlow", "sadlow"]


def test_a_reply_comes_in_whole_characters_as_it_is_sampled_and_cannot_steer_the_terminal(talk, monkeypatch):
    so_far = []
    script(monkeypatch, "é日🦊\x1b[2J\r\x9b\u202e.", lambda: so_far.append(sys.stdout.getvalue()))
    out, err = talk("Hi", "model=tiny")
    assert out == "é日🦊\\x1b[2J\\r\\x9b\\u202e.\n" and "cut" not in err
    assert so_far[:10] == ["", "", "é", "é", "é", "é日", "é日", "é日", "é日", "é日🦊"]


def test_a_chat_has_a_length_of_its_own_unless_one_is_given(talk, monkeypatch):
    script(monkeypatch, "a" * 70)
    assert talk("Hi", "model=tiny").out == "a" * 70 + "\n"
    assert talk("Hi", "model=tiny", "sampling.max_new_tokens=64").out == "a" * 64 + "\n"


def test_the_seed_the_temperature_and_the_nucleus_are_honoured(talk):
    def reply(*overrides):
        return talk("Hi", "model=tiny", "sampling.max_new_tokens=8", *overrides).out

    assert reply() == reply() != reply("seed=1")
    assert reply("sampling.top_p=1e-6") == reply("sampling.temperature=0") != reply()


@pytest.fixture
def opinionated(tmp_path):
    """Gives the setting that names a copy of the base model with this generation config."""
    folder = shutil.copytree(BASE, tmp_path / "opinionated")

    def name(**generation):
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2} | generation))
        return f"model.path={folder}"

    return name


@pytest.mark.parametrize(
    ("name", "narrow", "off"), [("temperature", 1e-4, 1), ("top_k", 1, 0), ("top_p", 1e-6, 1), ("min_p", 1, 0)]
)
def test_the_models_own_setting_holds_unless_the_key_is_given(talk, opinionated, name, narrow, off):
    def reply(model, *overrides):
        return talk("Hi", model, "sampling.max_new_tokens=8", *overrides).out

    (greedy,) = generated(BASE, ["Hi"])
    assert reply(opinionated(do_sample=True), f"sampling.{name}={narrow}") == greedy
    model = opinionated(do_sample=True, **{name: narrow})
    assert reply(model) == greedy != reply(model, f"sampling.{name}={off}")


def test_a_model_that_does_not_ask_to_sample_replies_as_generate_does_with_its_penalty(talk, opinionated):
    model = opinionated(temperature=0.9, repetition_penalty=50.0)
    (expected,) = generated(model.partition("=")[2], ["Hi"])
    assert talk("Hi", model, "sampling.max_new_tokens=8").out == expected != next(generated(BASE, ["Hi"]))
    assert talk("Hi", model, "sampling.max_new_tokens=8", "sampling.top_p=0.99").out != expected


def test_a_reasoning_template_gets_room_to_think(talk, monkeypatch, tmp_path):
    limits = []
    monkeypatch.setattr(SamplingEngine, "stream", lambda self, turn, *_: limits.append(len(turn.noise)))
    (file := tmp_path / "t.jinja").write_text(
        tiny_tokenizer().chat_template + "{{ '<think>' * add_generation_prompt }}"
    )
    talk("Hi", "model=tiny")
    talk("Hi", "model=tiny", f"data.template={file}")
    assert limits[0] == 512 and limits[1] > 900


@pytest.mark.parametrize(("length", "most"), [(1024, 1), (128, 2.5)])
def test_a_turn_costs_its_new_tokens_also_past_the_context(talk, monkeypatch, length, most):
    read, forward = [], torch.nn.Embedding.forward
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda self, ids: read.append(ids.numel()) or forward(self, ids))
    script(monkeypatch, "k" * 99)

    def cost(turns):
        read.clear()
        lines = "".join(f"{turn:04}\n" for turn in range(turns))
        talk(lines, "model=tiny", "sampling.max_new_tokens=1", f"data.max_length={length}")
        return sum(read)

    assert cost(41) - cost(1) <= most * 40 * 9  # a turn is five bytes and four markers


def test_commands_long_questions_and_lines_that_cannot_be_used(talk, prompts, monkeypatch, caplog):
    script(monkeypatch, "k")
    lines = b"\xef\xbb\xbfA\r\n\n/nope\n<|end|>\n\xff\n/system S\nB\\\nC\n/reset\n/system\n//x\n/exit\nD\n"
    assert talk(lines, "model=tiny").out == "k\n" * 3
    assert [prompt.removeprefix("<|begin|>").removesuffix("<|end|><|assistant|>") for prompt in prompts] == [
        "<|user|>A",
        "<|system|>S<|end|><|user|>A<|end|><|assistant|>k<|end|><|user|>B\nC",
        "<|user|>/x",
    ]
    assert caplog.text.count("is left out") == 3


def test_a_conversation_that_outgrows_the_context_continues_and_says_what_is_lost(talk, prompts, monkeypatch):
    script(monkeypatch, "k" * 30)
    err = talk("One?\nTwo?\n" + "x" * 50, "model=tiny", "data.max_length=32").err
    assert "no longer sees the oldest 1 of" in err and "only the end of this question" in err
    assert "[truncated at the context's end]" in err and "One?" not in prompts[1] and prompts[2].count("x") == 12


def test_ctrl_c_stops_a_reply_at_a_terminal_and_the_job_in_a_pipe(talk, prompts, monkeypatch):
    drawn = []

    def press():
        drawn.append(None)
        if len(drawn) == 3:
            os.kill(os.getpid(), signal.SIGINT)

    script(monkeypatch, "abcd", press)
    out, err = talk("A\nB\n", "model=tiny", terminal=True)
    assert out == "ab\ncd\n" and "[stopped]" in err and "<|assistant|>ab<|end|>" in prompts[1]
    drawn.clear()
    with pytest.raises(Interrupted):
        talk("A\nB\n", "model=tiny")


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (
            "model=tiny sampling.engine=vllm sampling.url=http://127.0.0.1:1",
            "sampling.engine has no effect",
        ),
        ("model=tiny sampling.eval_samples=2", "sampling.eval_samples has no effect with task=chat"),
        ("model=tiny reward.length_penalty=1", "reward.length_penalty has no effect with task=chat"),
        ("model=tiny reward=brevity", "A reward has no effect"),
        ("run_dir=nowhere", "holds no run"),
    ],
)
def test_what_a_chat_cannot_do_is_refused(talk, overrides, said):
    with pytest.raises(UserError, match=said):
        talk("Hi", *overrides.split())


def test_several_ranks_are_refused():
    with pytest.raises(UserError, match="one process"):
        chat(configure("task=chat", "model=tiny"), replace(join_ranks(), size=2))


def test_a_reward_model_is_refused_by_any_of_its_folders(run, talk):
    folder = run("mode=reward", "model.lora.rank=2", "train.max_steps=1").folder
    for part in ("", "model", "adapter"):
        with pytest.raises(UserError, match="a reward model, which generates no completions"):
            talk("Hi", f"model.path={folder / part}")


@pytest.mark.slow
def test_the_command_reads_a_pipe_and_writes_nothing_but_replies(tmp_path):
    line = command("task=chat", f"model.path={BASE}", *GREEDY)
    done = subprocess.run(line, input="Why?\nSo?\n", cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "".join(generated(BASE, ["Why?", "So?"])))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command_at_a_terminal_prompts_and_leaves_at_ctrl_c(tmp_path):
    ours, theirs = pty.openpty()

    def read_until(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 300)[0], seen
            seen += os.read(ours, 4096)

    line = command("task=chat", "model=tiny", "sampling.max_new_tokens=4", "sampling.temperature=0")
    with subprocess.Popen(line, stdin=theirs, stdout=theirs, stderr=theirs, cwd=tmp_path, env=environment()) as process:
        try:
            read_until(b"\n> ")
            os.write(ours, b"Hi\n")
            read_until(b"\n> ")
            while (
                psutil.Process(process.pid).status() == psutil.STATUS_RUNNING
            ):  # readline misses a signal until it waits
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
