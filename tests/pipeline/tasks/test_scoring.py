"""`task=score`, against rewards that are called directly."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import preftune
from data.errors import UserError
from pipeline.runs.row_file import RowFile
from pipeline.tasks import scoring
from tests.hooks import Crash
from tests.rewards import letters
from tests.support import REWARDS, Result, launch, pair_rows, write_rows
from trainers.models import tiny

slow = pytest.mark.slow
FILE = "scores.jsonl"
SCORE = ("task=score", "reward=function", f"reward.function={REWARDS}:letters")
ROWS = [{"prompt": row["prompt"], "completion": row["chosen"], "id": at} for at, row in enumerate(pair_rows(9))]


def scored(rows):
    return [row | {"reward": letters(None, [row["completion"]])[0]} for row in rows]


def test_each_row_is_written_in_order_with_its_reward_even_if_it_repeats_or_has_no_completion(run):
    empty = {"prompt": "Well?", "id": 9}
    result = run(*SCORE, rows=[*ROWS, empty, ROWS[0]])
    assert result.lines(FILE) == [*scored(ROWS), empty | {"reward": None}, *scored(ROWS[:1])]
    assert "1 of 11 rows get a reward of null" in result.summary["warnings"][0]


def test_a_pair_gets_a_reward_for_each_side(run):
    lines = run(*SCORE).lines(FILE)
    assert [[line["chosen_reward"], line["rejected_reward"]] for line in lines] == [
        letters(None, [row["chosen"], row["rejected"]]) for row in pair_rows(16)
    ]


def test_a_reward_gets_the_last_answer_of_a_conversation_and_the_rows_columns(tmp_path):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abc5", strict=True)]

    def correct(completions, truth, **_):
        return [float(own[-1]["content"] == wanted) for own, wanted in zip(completions, truth, strict=True)]

    rows = [{"messages": turns, "truth": truth} for truth in "545"]
    result = preftune.score("model=tiny", f"cache_dir={tmp_path}", data=rows, reward=correct, run_dir=tmp_path / "run")
    assert Result(result.folder).lines(FILE) == [row | {"reward": float(row["truth"] == "5")} for row in rows]
    assert result.summary["eval"]["reward"] == pytest.approx(2 / 3)


def test_completions_that_differ_only_in_their_calls_get_different_rewards(run):
    def calling(name):
        return [{"role": "assistant", "content": "", "tool_calls": [{"function": {"name": name, "arguments": {}}}]}]

    row = {"prompt": [{"role": "user", "content": "Go."}], "chosen": calling("walk"), "rejected": calling("sit")}
    (line,) = run(*SCORE, rows=[row]).lines(FILE)
    assert 0 != line["chosen_reward"] != line["rejected_reward"] != 0


def test_a_killed_scoring_resumes_with_no_row_lost_or_repeated(run, monkeypatch, tmp_path):
    monkeypatch.setattr(scoring, "_AT_ONCE", 4)
    given, append = (*SCORE, "data=local", f"data.path={write_rows(tmp_path / 'rows.jsonl', ROWS)}"), RowFile.append

    def dying(self, lines, groups):
        append(self, lines, groups)
        raise Crash

    with monkeypatch.context() as patch:
        patch.setattr(RowFile, "append", dying)
        for done in (4, 8):
            with pytest.raises(Crash):
                run(*given, folder="killed")
            assert Result(tmp_path / "killed").lines(FILE) == scored(ROWS[:done])
    assert run(*given, folder="killed").lines(FILE) == scored(ROWS)


def test_a_file_of_prompts_is_sent_to_generate(run):
    with pytest.raises(UserError, match="task=generate"):
        run(*SCORE, rows=[{"prompt": "Well?"}])


@slow
def test_a_reward_model_scores_as_a_plain_pass_does_on_two_ranks(run, tmp_path):
    folder = run("mode=reward").folder / "model"
    write_rows(tmp_path / "rows.jsonl", ROWS)
    given = ("task=score", "reward=model", f"reward.path={folder}", "model=tiny", "data=local", "data.path=rows.jsonl")
    launch(tmp_path, *given, "train.precision=fp32", "run_dir=two", ranks=2)
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), tiny.tiny_tokenizer()
    texts = [[*tokenizer.encode(row["prompt"] + row["completion"]), tokenizer.eos_token_id] for row in ROWS]
    plain = [model(torch.tensor([ids])).logits.item() for ids in texts]
    assert [line["reward"] for line in Result(tmp_path / "two").lines(FILE)] == pytest.approx(plain, abs=1e-5)
