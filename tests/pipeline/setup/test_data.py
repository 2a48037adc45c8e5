"""A job prepares and samples what it uses, and renders all of it in one way."""

import re
from collections import Counter
from functools import partial

import pytest
import yaml

from data.corpus import trials
from data.tokens.encoder import Encoder
from pipeline.runs.summary import Summary
from tests.pipeline.algorithms.test_iterative import SMALL, reward
from tests.support import pair_rows, write_rows
from trainers.models.files import ModelFiles


@pytest.fixture
def drafted(monkeypatch):
    """Each record that is rendered, with its encoder."""
    draft, calls = Encoder.draft, []
    monkeypatch.setattr(
        Encoder, "draft", lambda self, record, notes: calls.append((self, record)) or draft(self, record, notes)
    )
    return calls


@pytest.fixture
def eval_file(tmp_path):
    rows = [row | {"prompt": f"Held out {at}?"} for at, row in enumerate(pair_rows(12))]
    return write_rows(tmp_path / "test.jsonl", rows)


@pytest.mark.parametrize("extra", [(), (*reward(), "sampling.max_new_tokens=2")])
def test_an_evaluation_tokenizes_no_training_row(run, eval_file, drafted, extra):
    summary = run("task=eval", f"data.eval_path={eval_file}", *extra).summary
    assert {record.prompt for _, record in drafted} == {f"Held out {at}?" for at in range(12)}
    assert summary["data"]["eval"]["examples"] == 12


def test_an_evaluation_holds_out_the_rows_that_training_did(run, drafted, tmp_path):
    evaluated = run("task=eval", "data.eval_fraction=0.3").summary
    assert 0 < len(drafted) == evaluated["data"]["eval"]["rows"] < 16
    assert evaluated["eval"] == pytest.approx(
        run("data.eval_fraction=0.3", f"cache_dir={tmp_path / 'other'}").summary["eval_before"]
    )


def test_an_evaluation_still_balances_by_the_training_labels(run, eval_file):
    rows = [{"prompt": f"{at}?", "completion": " Yes", "label": at < 3} for at in range(4)]
    result = run("task=eval", "mode=kto", "mode.balance=true", f"data.eval_path={eval_file}", rows=rows)
    assert result.summary["labels"]["undesirable_weight"] == 3


def test_rounds_tokenize_no_training_completion(run, eval_file, drafted):
    run(*SMALL, *reward(), "mode.rounds=1", f"data.eval_path={eval_file}")
    assert {record.prompt for _, record in drafted if record.completions} == {f"Held out {at}?" for at in range(12)}


@pytest.mark.parametrize(
    ("settings", "count"), [((), 5), (("sampling.eval_prompts=7",), 7), (("data.max_eval_examples=9",), 9)]
)
def test_only_so_many_held_out_prompts_are_sampled(run, eval_file, monkeypatch, capsys, settings, count):
    monkeypatch.setattr("pipeline.config.rules.SAMPLED_PROMPTS", 5)
    result = run(*SMALL, *reward(), "mode.rounds=1", f"data.eval_path={eval_file}", *settings)
    asked = [[line["prompt"] for line in result.lines(f"rounds/{number}/replies.jsonl")] for number in (0, 1)]
    assert asked[0] == asked[1]
    assert len(set(asked[0])) == count
    assert (f"samples {count} of the 12 held-out prompts" in capsys.readouterr().out) == (count < 9)


def test_the_sampled_prompts_come_from_all_of_each_source(run, tmp_path):
    files = {
        name: write_rows(tmp_path / f"{name}.jsonl", [{"prompt": f"{name} {at}"} for at in range(count)])
        for name, count in (("many", 600), ("few", 6))
    }
    few = [f"+data.sources.few.{key}={files['few']}" for key in ("path", "eval_path")]
    settings = ("sampling.max_new_tokens=1", "sampling.eval_prompts=256", f"data.eval_path={files['many']}")
    result = run("task=eval", *reward(), *settings, *few)
    asked = [line["prompt"].split() for line in result.lines("replies.jsonl")]
    assert Counter(name for name, _ in asked) == {"many": 250, "few": 6}
    assert {int(at) // 100 for _, at in asked} == set(range(6))


def test_a_run_of_the_first_release_resumes_with_all_its_held_out_prompts(run, stop_at, eval_file, monkeypatch):
    settings = (*SMALL, *reward(), f"data.eval_path={eval_file}")
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.runs.attempts.Summary", partial(Summary, build_version=1))
        file = stop_at(2, *settings).folder / "config.yaml"
    stored = yaml.safe_load(file.read_text())
    del stored["sampling"]["eval_prompts"]
    file.write_text(yaml.safe_dump(stored))
    monkeypatch.setattr("pipeline.config.rules.SAMPLED_PROMPTS", 5)
    assert len(run(*settings, folder="stopped").lines("rounds/2/replies.jsonl")) == 12


def test_a_trial_names_its_keys_while_it_reads_the_first_rows(run, tmp_path, drafted, caplog, monkeypatch):
    monkeypatch.setattr(trials, "_FEW_ROWS", 50)
    file, drafted_by_then = write_rows(tmp_path / "many.jsonl", pair_rows(400)), []
    monkeypatch.setattr(caplog.handler, "filters", [lambda record: drafted_by_then.append(len(drafted)) or True])
    settings = (f"data.path={file}", "data.eval_fraction=0.1", "train.max_steps=2", "train.batch_size=2")
    run(*settings)
    run(*settings)  # from the cache
    assert drafted_by_then[0] <= 50
    first, second = re.findall(r"For a quick trial on a sample, add (.*)", caplog.text)
    assert first == second
    caplog.clear()
    data = run(*settings, *first.split()).summary["data"]
    assert (data["train"]["examples"], data["eval"]["examples"]) == (4, 32)
    run(*settings, "train.max_steps=20")
    assert "quick trial" not in caplog.text


def test_samples_tags_held_out_pairs_and_the_reward_model_share_one_rendering(run, eval_file, drafted):
    judge = run("mode=reward", "train.max_steps=1").folder / "model"
    drafted.clear()
    settings = ("mode.processor=csft", "reward=model", f"reward.path={judge}", "+data.template_options.mood=calm")
    result = run(*SMALL, *settings, f"data.eval_path={eval_file}", "data.chat=true")
    encoders = {encoder for encoder, _ in drafted}
    assert len(encoders) >= 4
    seen = {(tuple(e.stops), e.today.isoformat(), e.config.template_options["mood"]) for e in encoders}
    assert seen == {(ModelFiles("tiny", "").stop_ids(), result.summary["date"], "calm")}


def test_a_continued_run_with_plain_chats_keeps_the_extended_template(run):
    from transformers import AutoTokenizer

    asked, said = {"role": "user", "content": "Prime?"}, {"role": "assistant", "content": "No."}
    turns = [asked, said | {"reasoning_content": "Three threes."}]
    first = run("mode=sft", "train.max_steps=1", rows=[{"messages": turns}])
    second = run(f"continue_from={first.folder}", rows=[{"messages": [asked, said]}])
    rendered = AutoTokenizer.from_pretrained(second.folder / "model").apply_chat_template(turns, tokenize=False)
    assert rendered.endswith("<|assistant|><think>\nThree threes.\n</think>\n\nNo.<|end|>")
