import re
from argparse import Namespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import features, races, rows, sampling, training
from benchmarks.flops import useful_flops
from benchmarks.sides import Measured, read_lines
from data.examples import Example, Response
from tests.support import pair_rows, write_rows
from tests.trainers.architectures import build
from trainers.models.tiny import tiny_tokenizer

HEADLINE_ROWS = r"\| (DPO,|GRPO,|preftune, )"


def test_useful_flops_are_what_pytorch_counts_less_the_masked_half_of_attention():
    model = build("llama")
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(12)[None], logits_to_keep=5).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    masked = 3 * 2 * 2 * 2 * 32 * (12 * 11 // 2)  # passes, operations, products, layers, width, hidden pairs
    attention = 3 * 2 * 2 * 2 * 32 * 12 * 12
    useful = useful_flops(model, [Example([1] * 7, [Response([1] * 5)])])
    assert useful == counts[torch.ops.aten.mm] + attention - masked


def test_pairs_come_from_each_file_in_turn_and_those_passed_over_are_counted(tmp_path):
    usable = pair_rows(5)
    unusable = [usable[0] | {"chosen": "long " * 50}, usable[0] | {"chosen": usable[0]["rejected"]}]
    files = [write_rows(tmp_path / "a.jsonl", unusable + usable[:3]), write_rows(tmp_path / "b.jsonl", usable[3:])]
    pairs = rows.draw_pairs(files, 4, tiny_tokenizer(), 200)
    assert pairs.rows == [usable[at] for at in (0, 3, 1, 4)]
    assert pairs.left_out == {"too long": 1, "identical replies": 1}
    with pytest.raises(SystemExit, match="5 usable pairs of the 6 needed"):
        rows.draw_pairs(files, 6, tiny_tokenizer(), 200)


def test_a_ranked_list_gives_the_peer_its_six_pairs():
    pairs = [{"prompt": "p", "chosen": "a", "rejected": "b"}, {"prompt": "q", "chosen": "c", "rejected": "d"}]
    spelled = [row["prompt"] + row["chosen"] + row["rejected"] for row in rows.all_pairs(rows.ranked(pairs, 1))]
    assert spelled == ["pab", "pac", "pad", "pbc", "pbd", "pcd"]


def test_nothing_is_timed_when_the_losses_differ(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(races, "run_preftune", lambda *_: Measured(1, 1, 1, [0.693, 0.68], [5.0, 5.0]))
    monkeypatch.setattr(races, "run_trl", lambda *_: Measured(1, 1, 1, [0.693, 0.67], [5.0, 5.0]))
    bench = races.Bench(Namespace(model="random-tiny", data=None, pairs=8, max_length=512, batch_size=8), tmp_path)
    with pytest.raises(SystemExit, match="do not compute the same"):
        bench.dpo()


def test_grpo_reports_both_sides_tokens_and_says_when_the_race_is_unfair(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(races, "run_preftune", lambda *_: Measured(2, 3, 1, [1e-8], [5.0], 900, 0.25))
    monkeypatch.setattr(races, "run_trl", lambda *_: Measured(7, 5, 1, [-1e-8], [5.0], 1000))
    monkeypatch.setattr("sys.argv", ["bench", "--model", "random-tiny", "--work", "grpo", "--trl-micro-batch", "1"])
    training.main()
    printed = capsys.readouterr().out
    for words in ("3.50 times", "0.60 of TRL's", "900, and TRL's 1,000 (-10.0%)", "token: 3.15 times", "flatters"):
        assert words in printed
    (file,) = tmp_path.rglob("grpo.jsonl")
    lengths = [len(row["prompt"].split()) for row in read_lines(file)]
    assert len(lengths) == 8 and 135 <= min(lengths) < max(lengths) <= 165


def test_without_a_model_or_a_kind_of_work_it_gives_a_row_for_each_headline_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(training, "HEADLINE", {"random-tiny": 16})
    monkeypatch.setattr(races, "matmul_rate", lambda *_: 1.0)
    monkeypatch.setattr(races, "run_preftune", lambda *_: Measured(2, 3, 1, [0.693], [5.0], 900))
    monkeypatch.setattr(races, "run_trl", lambda *_: Measured(7, 5, 1, [0.693], [5.0], 1000))
    monkeypatch.setattr(training, "SAMPLED", "random-tiny")
    monkeypatch.setattr(sampling, "NEW_TOKENS", 2)
    monkeypatch.setattr(features, "FEATURES", {})
    monkeypatch.setattr("sys.argv", ["bench", "--trl-micro-batch", "1"])
    training.main()
    dpo, grpo, ours, *_ = [row for row in capsys.readouterr().out.splitlines() if re.match(HEADLINE_ROWS, row)]
    assert dpo.startswith("| DPO, random-tiny, 16 pairs | 3.50 times") and dpo.endswith("| 0.60 |")
    assert (
        grpo.startswith("| GRPO, random-tiny, 8 prompts, for each sampled token | 3.15 times")
        and float(ours.split(" | ")[1].split()[0]) > 0
    )


@pytest.mark.slow
def test_a_feature_is_timed_through_the_command_through_python_and_in_trl(capsys):
    features.main(["--model", "random-tiny", "--only", "resuming", "--scales", "1"])
    name, size, *seconds = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    command, python, trl, speed, silence = map(float, seconds)
    assert (name, size) == ("resuming", "8") and python > 0 and 0 < silence <= command
    assert speed == pytest.approx(trl / command, rel=0.1)


@pytest.mark.slow
def test_grpo_is_checked_against_trl_and_raced_with_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    options = "--model random-tiny --work grpo --prompts 4 --step-prompts 2 --repeats 1 --trl-micro-batch 4"
    monkeypatch.setattr("sys.argv", ["bench", *options.split()])
    training.main()
    assert "Over 2 steps in fp32" in capsys.readouterr().out
    (file,) = tmp_path.rglob("runs.jsonl")
    ours, theirs = read_lines(file)
    for side in (ours, theirs):
        assert len(side["norms"]) == 2 and min(side["norms"]) > 0 and side["equal_groups"] == 0
        assert 0.9 < side["sampled_tokens"] / (4 * 8 * 64) <= 1
