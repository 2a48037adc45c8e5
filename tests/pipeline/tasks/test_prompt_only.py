"""`task=eval` on rows that hold only a prompt, without a reward."""

from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from data.errors import UserError
from pipeline.reporting.report import write_report
from pipeline.reporting.results import show_summary
from pipeline.runs.stored import StoredRun
from tests.data.samples import assistant, user
from tests.support import ROOT, Result, launch, pair_rows, plain_log_prob, write_rows

RUN = ROOT / "tests" / "released" / "v1" / "runs" / "finished"  # trained on plain text
POLICY, BASE = RUN / "model", RUN.parent.parent / "base"
QUESTIONS = [f"Is {count} a prime?" for count in range(6)]
ROWS = [{"prompt": question} for question in QUESTIONS]
BARE = ("task=eval", "sampling.max_new_tokens=6")
BOTH = (f"model.path={POLICY}", f"model.reference={BASE}", "data.max_length=128")


def greedy(model, ids):
    return model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=6)[0, len(ids) :].tolist()


def test_both_models_answer_every_prompt_as_generate_does_and_the_metrics_are_of_those_completions(run, capsys):
    result = run(*BARE, *BOTH, "sampling.temperature=0", "data.chat=true", "train.show_replies=1", rows=ROWS)
    tokenizer, lines = AutoTokenizer.from_pretrained(BASE), result.lines("replies.jsonl")
    policy, reference = (AutoModelForCausalLM.from_pretrained(folder) for folder in (POLICY, BASE))
    ours, theirs, ratios = [], [], []
    for line, question in zip(lines, QUESTIONS, strict=True):
        ids = tokenizer.apply_chat_template([user(question)], add_generation_prompt=True, return_dict=False)
        ours.append(greedy(policy, ids))
        theirs.append(greedy(reference, ids))
        ratios.append((plain_log_prob(policy, ids, ours[-1]) - plain_log_prob(reference, ids, ours[-1])).item())
        texts = tokenizer.batch_decode([ours[-1], theirs[-1]], skip_special_tokens=True)
        assert [line["prompt"], line["policy"], line["reference"]] == [[user(question)], *texts]
        assert line["policy_finished"] == (ours[-1][-1] == tokenizer.eos_token_id)
    figures = result.summary["eval"]
    assert figures.keys() == {"kl", "kl_stderr", "length", "finished", "reference_length", "reference_finished"}
    assert figures["kl"] == pytest.approx(fmean(ratios), abs=1e-4) and abs(figures["kl"]) > 1e-3
    assert (figures["length"], figures["reference_length"]) == (fmean(map(len, ours)), fmean(map(len, theirs)))
    show_summary(StoredRun.read(result.folder))
    write_report(result.folder)
    said = capsys.readouterr().out
    assert "reference_length" in said and "completions are truncated at sampling.max_new_tokens=6" in said
    assert QUESTIONS[4] in (result.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("overrides", "seen"),
    [((), "<|begin|><|user|>Is 0 a prime?<|end|><|assistant|>"), (BOTH, "<|begin|>Is 0 a prime?")],
)
def test_prompts_are_put_as_the_models_run_put_them_or_else_through_its_template(run, overrides, seen):
    result = run(*BARE, *overrides, "train.show_replies=1", rows=ROWS)
    assert result.summary["replies"][0]["prompt"] == seen


def test_a_model_that_was_trained_on_transcripts_gets_its_prompts_as_one(run):
    rows = [{"messages": [user(question), assistant("No.")]} for question in QUESTIONS]
    trained = run("mode=sft", "data.chat=false", "train.batch_size=6", rows=rows)
    result = run(*BARE, f"model.path={trained.folder / 'model'}", "train.show_replies=1", rows=ROWS)
    assert result.summary["replies"][0]["prompt"] == "<|begin|>\n\nHuman: Is 0 a prime?\n\nAssistant:"


def test_the_keys_of_sampling_choose_the_prompts_and_the_completions(run):
    few = (*BARE, "sampling.eval_prompts=2", "sampling.eval_samples=3")
    first, other = (run(*few, f"seed={seed}", rows=ROWS).lines("replies.jsonl") for seed in (0, 1))
    assert len(first) == 6 and len({str(line["prompt"]) for line in first}) == 2
    assert len({line["policy"] for line in first + other}) == 12


def test_a_share_that_is_asked_for_and_a_file_of_held_out_rows_are_taken_as_in_training(run, tmp_path):
    assert 0 < len(run(*BARE, "data.eval_fraction=0.5", rows=ROWS).lines("replies.jsonl")) < len(ROWS)
    (table := tmp_path / "questions.csv").write_text("prompt\nWhy?\nHow?\n")
    lines = run(*BARE, f"data.eval_path={table}").lines("replies.jsonl")
    assert [line["prompt"] for line in lines] == [[user("Why?")], [user("How?")]]


@pytest.mark.parametrize("mode", ["dpo", "sft"])
def test_conversations_that_await_a_completion_are_prompts_and_unusable_rows_are_counted(run, mode):
    rows = [{"messages": [user(question)]} for question in [*QUESTIONS, "What is <|end|>?"]]
    result = run(*BARE, f"mode={mode}", rows=rows)
    assert len(result.lines("replies.jsonl")) == 6
    assert result.summary["data"]["eval"]["dropped"] == {"control token in the text": 1}


def test_rows_with_completions_are_still_scored(run):
    rows = [{"messages": [user(question), assistant("No."), user("Sure?")]} for question in QUESTIONS]
    assert "loss" in run("task=eval", "mode=sft", "data.eval_fraction=0.5", rows=rows).summary["eval"]


@pytest.mark.parametrize(
    ("rows", "key"),
    [
        (ROWS, "reward.length_penalty=1"),
        (ROWS, "sampling.max_first_tokens=4"),
        (ROWS, "sampling.patience=4"),
        (pair_rows(4), "reward.unfinished_penalty=1"),
        (pair_rows(4), "sampling.temperature=0.5"),
        (pair_rows(4), "sampling.eval_samples=2"),
    ],
)
def test_a_key_that_the_evaluation_does_not_read_is_refused(run, rows, key):
    with pytest.raises(UserError, match=f"{key.partition('=')[0]} has no effect"):
        run("task=eval", key, rows=rows)


def test_a_completion_must_leave_room_for_its_prompt(run):
    with pytest.raises(UserError, match="leaves no room for a prompt"):
        run("task=eval", "sampling.max_new_tokens=5000", rows=ROWS)


@pytest.mark.slow
def test_two_ranks_give_the_completions_of_one(run, tmp_path):
    alone = run(*BARE, *BOTH, rows=ROWS).lines("replies.jsonl")
    data = ("data=local", f"data.path={write_rows(tmp_path / 'asked.jsonl', ROWS)}")
    launch(tmp_path, *BARE, *BOTH, *data, "run_dir=two", ranks=2)
    both = Result(tmp_path / "two").lines("replies.jsonl")
    assert [line["policy"] for line in both] == [line["policy"] for line in alone]
