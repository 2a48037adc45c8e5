import pytest

from tests.support import write_rows
from tests.tiny import TOKENIZER
from trainers.models.files import ModelFiles

LAYOUT_FILES = {
    "alpaca_kto_en.json": "kto",
    "alpaca_ranked_oasst_zh.json": "dpo",
    "alpaca_sft_en.json": "sft",
    "hh_helpful_messages.jsonl": "dpo",
    "roll_comparison_gpt4_zh.json": "dpo",
    "sharegpt_dpo_en.json": "dpo",
    "sharegpt_kto_en.json": "kto",
    "sharegpt_sft_toolcall_en.json": "sft",
    "ultrachat_200k_16.jsonl": "sft",
    "ultrafeedback_binarized_16.jsonl": "dpo",
}


def test_inspect_reports_what_would_be_trained_and_loads_no_weights(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ModelFiles, "weights", lambda *_, **__: pytest.fail("weights were loaded"))
    rows = [
        {"prompt": "ab", "chosen": "cde", "rejected": "f"},
        {"prompt": "ab", "chosen": "cde", "rejected": "f"},
        {"prompt": "[red]\x1b[2J", "chosen": "g", "rejected": "hi"},
        {"prompt": "j", "chosen": "same", "rejected": "same"},
    ]
    held_out = f"data.eval_path={write_rows(tmp_path / 'eval.jsonl', rows[:1])}"
    result = run("task=inspect", "data.chat=false", held_out, rows=rows)
    train, figures = result.summary["data"]["train"], result.summary["inspect"]
    assert (train["rows"], train["examples"], train["dropped"]) == (4, 3, {"identical replies": 1})
    assert (figures["chosen_longer"], figures["duplicates"], figures["prompts_shared_with_eval"]) == (2, 1, 1)
    # With BOS and EOS: 3 + 4 + 2 twice, and 10 + 2 + 3; padded, six rows of 13.
    assert (figures["packed_tokens"], figures["unpadded_tokens"], figures["padded_tokens"]) == (33, 49, 78)
    assert sum(item["count"] for item in figures["response_lengths"]) == 6
    first = result.lines("examples.jsonl")[0]
    assert TOKENIZER.decode(first["prompt_ids"]) == "<|begin|>ab"
    assert list(map(TOKENIZER.decode, first["response_ids"])) == ["cde<|end|>", "f<|end|>"]
    shown = capsys.readouterr().out
    assert "chosen: ⟦cde<|end|>⟧" in shown
    assert r"[red]\x1b[2J" in shown


def test_inspect_shows_class_balance_and_which_turns_are_trained(run, capsys):
    run("task=inspect", "mode=kto", rows=[{"prompt": "a", "completion": "b", "label": at == 0} for at in range(4)])
    assert "1 desirable (25%), 3 undesirable" in capsys.readouterr().out
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    run("task=inspect", "mode=sft", rows=[{"messages": turns}])
    assert "⟦b<|end|>⟧<|user|>c<|end|><|assistant|>⟦d<|end|>⟧" in capsys.readouterr().out


@pytest.mark.parametrize("name", LAYOUT_FILES)
@pytest.mark.slow
def test_each_public_sample_trains_with_only_its_mode_and_path(run, shared, name):
    folder = shared / "data" / "layouts"
    assert {path.name for path in folder.iterdir()} == LAYOUT_FILES.keys()
    summary = run(f"mode={LAYOUT_FILES[name]}", "data=local", f"data.path={folder / name}", "train.max_steps=1").summary
    assert (summary["status"], summary["steps"]) == ("finished", 1)
    train = summary["data"]["train"]
    assert train["examples"] >= 0.85 * (train["rows"] - 4 * name.startswith("ultrafeedback"))  # which has four ties


def test_a_mixs_repeats_are_not_duplicates_and_its_files_are_shown(run, tmp_path, capsys):
    rows = [{"prompt": f"Q{at}", "chosen": "a", "rejected": "b"} for at in range(22)]
    small = write_rows(tmp_path / "small.jsonl", rows[20:])
    mix = [f"+data.sources.b.path={small}", "+data.sources.b.weight=1", "data.sources.local.weight=1"]
    summary = run("task=inspect", *mix, rows=rows[:20]).summary
    assert summary["data"]["train"]["repeated"] > 0
    assert summary["inspect"]["duplicates"] == 0
    assert "Files of b for train" in capsys.readouterr().out


def test_inspect_shows_a_list_of_completions_that_a_cut_leaves_as_one_pair(run, capsys):
    row = {"prompt": "Q", "responses": ["x" * 50 + "a", "y", "x" * 50 + "b"], "scores": [2, 1, 1]}
    run("task=inspect", "data.max_length=32", rows=[row])
    assert "rejected: ⟦y<|end|>⟧" in capsys.readouterr().out
