"""What rounds keep, read back and spend."""

import json
import shutil
from pathlib import Path

import pytest

from data.errors import UserError
from pipeline.setup import models
from tests.pipeline.algorithms.test_iterative import SMALL, reward, trained  # noqa: F401
from tests.pipeline.runs.test_restarts import assert_identical
from tests.released.test_stored import COMMANDS, V1, assert_same_weights
from tests.support import Result, launch, run_in_process, write_rows
from tests.tiny import TOKENIZER
from trainers.models.files import ModelFiles

CHATS = [{"prompt": [{"role": "user", "content": f"Question {at}?"}], "notes": {"seen": [at]}} for at in range(4)]


@pytest.fixture
def held_out(pairs):
    return f"data.eval_path={pairs}", "data.max_eval_examples=3"


def test_a_reward_that_changes_what_it_is_given_changes_nothing_else(run, tmp_path):
    settings = (*SMALL, "mode.processor=csft", f"data.eval_path={write_rows(tmp_path / 'test.jsonl', CHATS)}")
    meddled, clean = (run(*settings, *reward(name), rows=CHATS) for name in ("meddles", "letters"))
    assert_identical(meddled, clean)
    for file in ("rounds/2/samples.jsonl", "rounds/2/pairs.jsonl", "rounds/2/replies.jsonl", "reference_replies.jsonl"):
        assert meddled.lines(file) == clean.lines(file)


def test_a_later_round_of_ties_ends_the_run_with_what_it_has_learned(run, caplog):
    ended, one_round = run(*SMALL, *reward("tires"), "mode.rounds=3"), run(*SMALL, *reward(), "mode.rounds=1")
    assert_identical(ended, one_round)
    assert ended.summary["status"] == "finished"
    assert "Round 2 has no usable pair or example. Of its prompts: 4 with equal rewards" in ended.summary["ended_early"]
    assert "The run ends after round 1" in caplog.text


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_rounds_partial_batch_is_trained(run, trained, epochs):  # noqa: F811
    result = run(*SMALL, *reward(), "mode.rounds=1", "mode.prompts=15", "train.batch_size=8", f"train.epochs={epochs}")
    assert [len(step) for step in trained] == [8, 7] * epochs
    assert len({tuple(example.prompt) for step in trained[:2] for example in step}) == 15
    assert result.summary["rounds"][1]["dropped"] == {}


@pytest.mark.slow
def test_a_run_stopped_before_a_partial_batch_goes_on_to_the_same_weights(run, stop_at):
    settings = (*SMALL, *reward(), "mode.prompts=7", "train.epochs=2", "train.save_every=1")
    stop_at(6, *settings)
    assert_identical(run(*settings, folder="stopped"), run(*settings))


@pytest.mark.parametrize(
    ("settings", "dropped"),
    [
        (("mode.prompts=7", "train.max_steps=1"), {"examples beyond train.max_steps": 3}),
        (("mode.prompts=7", "train.drop_last=true"), {"examples in a partial batch": 3}),
        (("mode.processor=labels", "train.batch_size=5"), {}),  # 16 examples, the last in a step of its own
    ],
)
def test_examples_that_no_step_takes_are_counted_as_dropped(run, trained, settings, dropped):  # noqa: F811
    entry = run(*SMALL, *reward(), "mode.rounds=1", *settings).summary["rounds"][1]
    assert entry["dropped"] == dropped
    assert sum(map(len, trained)) + sum(dropped.values()) == entry["examples"]


def with_another(name, value):
    def edit(content):
        first, *rest = content.splitlines(keepends=True)
        return b"".join([json.dumps(json.loads(first) | {name: value}).encode() + b"\n", *rest])

    return edit


DAMAGES = {
    "cut": lambda content: content[:-20],
    "emptied": lambda content: b"",
    "zeroed": lambda content: content[:50] + bytes(30) + content[80:],
    "not text": lambda content: b"\xff" + content,
    "without its last line": lambda content: b"".join(content.splitlines(keepends=True)[:-1]),
    "other ids": with_another("reply_ids", [70, 71]),
    "another reward": with_another("reward", 5.0),
}
IN_ROUND_TWO = (*SMALL, *reward(), "train.batch_size=2", "mode.reference=previous", "train.save_every=1")


def damage(path, how):
    path.write_bytes(DAMAGES[how](path.read_bytes()))


@pytest.mark.parametrize(
    ("file", "how", "kept"),
    [
        ("rounds/2/samples.jsonl", "cut", 3),
        pytest.param("rounds/2/reference/*.scores", "cut", 3, marks=pytest.mark.slow),
        # The round's start has no checkpoint left.
        pytest.param("rounds/2/samples.jsonl", "another reward", 1, marks=pytest.mark.slow),
        pytest.param("reference_replies.jsonl", "cut", 1, marks=pytest.mark.slow),
    ],
)
def test_a_damaged_file_is_made_again_from_the_weights_that_gave_it(run, stop_at, held_out, caplog, file, how, kept):
    settings = (*IN_ROUND_TWO, *held_out, f"train.keep_checkpoints={kept}")
    (path,) = stop_at(4, *settings).folder.glob(file)
    damage(path, how)
    continued, alone = run(*settings, folder="stopped"), run(*settings)
    assert f"{path} is damaged" in caplog.text
    assert_identical(continued, alone)
    assert continued.summary["rounds"] == alone.summary["rounds"]


@pytest.mark.parametrize("how", DAMAGES)
def test_any_damage_to_stored_samples_is_noticed(run, held_out, tmp_path, caplog, monkeypatch, how):
    settings = ("task=eval", *held_out, *reward(), "sampling.max_new_tokens=4")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("pipeline.evaluation.sampled.sample_metrics", lambda *_: 1 / 0)
        run(*settings, folder="stopped")
    whole = (path := tmp_path / "stopped" / "reference_replies.jsonl").read_bytes()
    damage(path, how)
    run(*settings, folder="stopped")
    assert f"{path} is damaged" in caplog.text
    assert path.read_bytes() == whole


@pytest.mark.parametrize("how", [pytest.param("cut", marks=pytest.mark.slow), "other ids"])
def test_the_first_releases_samples_are_checked_without_checksums(tmp_path, monkeypatch, caplog, how):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    damage(Path("runs/iterative/rounds/2/samples.jsonl"), how)
    result = run_in_process(Path("runs/iterative"), *COMMANDS["iterative"])
    assert "samples.jsonl is damaged" in caplog.text
    assert_same_weights(result.folder / "model" / "model.safetensors", "expected/iterative/model.safetensors")


@pytest.mark.parametrize(
    "extra", [(), pytest.param(("data.chat=true", "data.template=chatml"), marks=pytest.mark.slow)]
)
def test_lora_rounds_load_the_model_once_and_end_as_if_the_reference_were_loaded(run, held_out, monkeypatch, extra):
    settings, loads, load = (*SMALL, *reward(), *held_out, "model.lora.rank=2", *extra), [], ModelFiles.weights
    monkeypatch.setattr(
        ModelFiles, "weights", lambda *given, **more: loads.append(not more.get("empty")) or load(*given, **more)
    )
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.fit.save_results", lambda *_: None)
        once = run(*settings, "mode.rounds=3")
    assert sum(loads) == 1
    monkeypatch.setattr(models, "TrainedWeights", lambda model: None)
    assert once.lines() == run(*settings, "mode.rounds=3").lines()
    assert sum(loads) > 5
    assert abs(once.summary["eval"]["kl"]) > 1e-4


@pytest.mark.slow
def test_a_restart_of_lora_rounds_keeps_the_starting_model_as_the_reference(run, stop_at, held_out):
    settings = (*SMALL, *reward(), *held_out, "model.lora.rank=2")
    stop_at(2, *settings)
    assert_identical(run(*settings, folder="stopped"), run(*settings))


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_lora_rounds_with_a_partial_batch_are_the_same_on_two_ranks(run, pairs, held_out, tmp_path, parallel):
    settings = (*SMALL, *reward(), *held_out, "model.lora.rank=2", "mode.prompts=5", "train.lr=1e-3")
    data = ("model=tiny", "data=local", f"data.path={pairs}")
    launch(tmp_path, *data, *settings, f"parallel={parallel}", "run_dir=two", ranks=2)
    for line, expected in zip(Result(tmp_path / "two").lines(), run(*settings).lines(), strict=True):
        assert line == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(
    ("keep", "template", "kept", "lost"),
    [
        ("start", "{input} [{reward}]", "first", "last"),
        ("end", "{input} [{reward}]", "last", "first"),
        ("end", "[{reward}] {input}", "last", "first"),
    ],
)
def test_a_long_tagged_prompt_keeps_its_sources_side_and_its_tag(run, trained, chat, keep, template, kept, lost):  # noqa: F811
    lengths = ("data.max_length=48", f"data.sources.local.keep={keep}", f"data.chat={chat}")
    tagging = ("mode.processor=csft", f"mode.reward_template='{template}'", "mode.rounds=1")
    run(*SMALL, *reward("constant"), *lengths, *tagging, rows=[{"prompt": "first " + "word " * 30 + "last"}])
    prompt = trained[0][0].prompt
    assert len(prompt) == 48 - 8
    assert [part in TOKENIZER.decode(prompt) for part in (kept, "[1.00]", lost)] == [True, True, False]


def test_a_reward_that_exits_is_a_failure_with_its_place(run):
    with pytest.raises(UserError, match=r"raised SystemExit \(.*rewards.py, line \d+\)"):
        run(*SMALL, *reward("exits"))
