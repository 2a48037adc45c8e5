"""`continue_from`: two runs, one after the other, against one run of both lengths."""

import shutil
import signal
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from data.errors import UserError
from pipeline.runs.run import AlreadyFinished
from tests.data.samples import assistant, user
from tests.released.test_stored import V1
from tests.staged import perform_quickly
from tests.support import REWARDS, Result, configure, launch, pair_rows, run_in_process, snapshot, write_rows
from trainers.models import tiny

USUAL = ("train.schedule=constant", "train.warmup_steps=3", "train.batch_size=4", "train.weight_decay=0.1")
ONLINE = ("reward=function", f"reward.function={REWARDS}:by_ids", "sampling.max_new_tokens=4", "mode.samples=3")
EPOCHS = ("train.epochs=1", "train.epochs=1", "train.epochs=2")
STEPS = ("train.max_steps=1", "train.max_steps=4", "train.max_steps=5")


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def trained(*results):
    lines = [line for result in results for line in result.lines() if "train/loss" in line]
    return [{name: line[name] for name in line if not name.startswith("eval/")} for line in lines]


def assert_same_weights(one, other):
    torch.testing.assert_close(one.weights(), other.weights(), rtol=0, atol=0)


def test_one_epoch_and_then_a_second_equal_two(run, pairs):
    settings = (*USUAL, f"data.eval_path={pairs}")
    first, both = run(*settings), run(*settings, "train.epochs=2")
    before = snapshot(first.folder)
    second = run(*settings, f"continue_from={first.folder}")
    assert trained(first, second) == trained(both) and len(trained(both)) == 8
    assert_same_weights(second, both)
    assert second.summary["eval_before"] == first.summary["eval"] and second.summary["eval"] == both.summary["eval"]
    assert second.summary["continued"] == {"folder": str(first.folder), "step": 4, "exact": True, "optimizer_steps": 4}
    assert snapshot(first.folder) == before and "warnings" not in second.summary


@pytest.mark.parametrize(
    ("settings", "lengths"),
    [
        (("mode=kto", "model.lora.rank=2"), STEPS),
        (("mode=grpo", *ONLINE, "mode.updates=2", "mode.beta=0.1"), STEPS),
        (("mode=iterative", *ONLINE, "mode.prompts=4"), ("mode.rounds=1", "mode.rounds=1", "mode.rounds=2")),
        slow(
            ("mode=iterative", *ONLINE, "mode.reference=previous"), ("mode.rounds=1", "mode.rounds=1", "mode.rounds=2")
        ),
        slow(("mode=sft", "train.optimizer=adamw_bf16"), STEPS),
        slow(("mode=reward", "train.optimizer=adamw_8bit"), EPOCHS),
        slow(("model.quantization=nf4", "model.lora.rank=2", "model.save_dtype=bf16"), EPOCHS),
    ],
)
@pytest.mark.slow
def test_every_mode_continues_as_if_it_had_never_ended(run, settings, lengths):
    first, both = run(*USUAL, *settings, lengths[0]), run(*USUAL, *settings, lengths[2])
    second = run(*USUAL, *settings, lengths[1], f"continue_from={first.folder}")
    assert trained(first, second) == trained(both)
    assert_same_weights(second, both)


def test_a_chain_of_runs_needs_no_setting_again_and_survives_a_signal(run, stop_at, tmp_path):
    first, whole = run(*USUAL, "mode=sft", "train.max_steps=2"), run(*USUAL, "mode=sft", "train.max_steps=6")
    second = run_in_process(tmp_path / "second", f"continue_from={first.folder}", f"cache_dir={tmp_path}")
    stop_at(1, f"continue_from={second.folder}", number=signal.SIGTERM)
    third = run(f"continue_from={second.folder}", folder="stopped")
    assert trained(first, second, third) == trained(whole)
    assert_same_weights(third, whole)
    shutil.rmtree(second.folder / "final")
    with pytest.raises(AlreadyFinished):
        run(f"continue_from={second.folder}", folder="stopped")


def test_new_data_are_read_from_their_beginning_against_the_first_reference(run):
    first, rows = run(*USUAL, "train.max_steps=3"), pair_rows(24)[16:]
    second = run(*USUAL, f"continue_from={first.folder}", "train.epochs=1", rows=rows)
    by_hand = run(*USUAL, f"model.path={first.folder / 'model'}", "model.reference=tiny", rows=rows)
    assert second.curve("step") == [4, 5] and second.curve("train/epoch") == [0.5, 1]
    assert second.curve()[0] == pytest.approx(by_hand.curve()[0], abs=1e-6) != pytest.approx(0.6931, abs=1e-3)


def test_a_falling_rate_starts_again_from_its_peak_without_another_warm_up(run):
    first = run("train.warmup_steps=1", "train.max_steps=2")
    second = run(f"continue_from={first.folder}", "train.max_steps=4")
    assert second.curve("train/learning_rate") == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])


def test_another_batch_size_continues_with_the_examples_that_are_left(run):
    first = run("train.batch_size=2", "train.max_steps=2")
    second = run(f"continue_from={first.folder}", "train.batch_size=4", "train.max_steps=1")
    assert second.curve("train/epoch") == [0.5]


@pytest.mark.parametrize("settings", [(), ("model.lora.rank=2",), slow(("mode=reward", "model.lora.rank=2"))])
def test_without_a_final_state_the_weights_the_reference_and_the_place_are_kept(run, settings):
    first = run(*USUAL, *settings, "train.max_steps=3", "train.final_state=false")
    longer = run(*USUAL, *settings, "train.max_steps=4")
    second = run(f"continue_from={first.folder}", "train.max_steps=1")
    assert not (first.folder / "final").exists() and "no final state" in second.summary["warnings"][0]
    assert second.curve() == pytest.approx(longer.curve()[3:], abs=1e-6)
    assert second.curve("train/learning_rate") == [0]  # a new optimizer warms up


def test_a_run_has_no_final_state_if_it_is_told_to_keep_none(run):
    assert [(run(f"train.final_state={keep}").folder / "final").exists() for keep in (True, False)] == [True, False]


def test_a_released_run_continues_from_its_weights_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    first, before = Result(Path("runs/finished")), snapshot(Path("runs/finished"))
    second = run_in_process(Path("more"), "continue_from=runs/finished", "cache_dir=cache")
    assert second.summary["eval_before"]["loss"] == pytest.approx(first.summary["eval"]["loss"], abs=1e-5)
    assert second.summary["steps"] == 2 * first.summary["steps"] and "no final state" in second.summary["warnings"][0]
    assert snapshot(first.folder) == before


def test_a_disk_with_room_for_the_model_alone_still_gets_the_model(run, monkeypatch):
    size = sum(weight.nbytes for weight in run().weights().values())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Disk", "total free")(10**12, 2 * size))
    result = run()
    assert result.weights() and "no room for the final state" in result.summary["warnings"][0]


def test_keys_that_are_given_replace_the_earlier_runs_and_the_rest_stay(run, tmp_path):
    first = run("mode=kto", "mode.beta=0.3", "train.max_steps=1", "+data.template_options.a=1", "data.max_length=99")

    def settings(*overrides):
        return configure(f"continue_from={first.folder}", *overrides)

    plain = settings()
    assert (plain.mode.name, plain.mode.beta, plain.train.lr, plain.train.max_steps) == ("kto", 0.3, 1e-3, 1)
    assert plain.run_dir is None and plain.data.template_options == {"a": 1}
    assert settings("mode=kto").train.lr == 1e-3 and settings("mode.beta=0.1").mode.beta == 0.1
    assert settings("train.epochs=1").train.max_steps is None
    assert settings("data.path=new.csv").data.sources["local"].path == "new.csv"
    for group in ("hh", "demo"):
        data = settings(f"data={group}").data
        assert (list(data.sources), data.path, data.max_length) == ([group], None, 99)
    assert list(settings("+data.sources.more.path=a.csv").data.sources) == ["local", "more"]


def test_an_earlier_key_does_not_overrule_one_that_is_given(run, pairs):
    ending = ("train.patience=2", "train.eval_every=1", "metric_best=lowest", f"data.eval_path={pairs}")
    earlier = f"continue_from={run(*ending, 'train.max_steps=1', 'mode.label_smoothing=0.1').folder}"
    assert configure(earlier).train.keeps_best and not configure(earlier, "train.keep_best=false").train.keeps_best
    assert configure(earlier, "metric=eval/rewards/accuracies").metric_best == "auto"
    assert configure(earlier, "model=smollm2").model.path == "HuggingFaceTB/SmolLM2-135M-Instruct"
    with pytest.raises(UserError, match=r"To leave it out, set mode\.label_smoothing=0\.0\."):
        perform_quickly(earlier, "mode.loss=ipo")
    assert configure(earlier, "mode.loss=ipo", "mode.label_smoothing=0.0").mode.loss == "ipo"


def test_a_template_that_the_earlier_run_added_stays_on_plain_data(run, tmp_path):
    tokenizer = tiny.tiny_tokenizer()
    tokenizer.chat_template = None
    for part in (tokenizer, tiny.tiny_model(AutoModelForCausalLM, tiny.tiny_config())):
        part.save_pretrained(tmp_path / "base")
    base, chats = f"model.path={tmp_path / 'base'}", [{"messages": [user(f"{n}?"), assistant("So.")]} for n in range(8)]
    first = run("mode=sft", base, rows=chats)
    second = run(base, f"continue_from={first.folder}")
    templates = [(result.folder / "model" / "chat_template.jinja").read_text() for result in (first, second)]
    assert "<|im_start|>" in templates[0] == templates[1]


def test_what_cannot_be_continued_is_refused_with_its_remedy(run, stop_at, tmp_path):
    first, stopped = run("train.max_steps=1").folder, stop_at(1, number=signal.SIGTERM).folder
    cases = {
        "mode.name=dpo, not sft": [f"continue_from={first}", "mode=sft"],
        "model.lora.rank=0, not 2": [f"continue_from={first}", "model.lora.rank=2"],
        "Leave train.optimizer out": [f"continue_from={first}", "train.optimizer=adamw_bf16"],
        "Leave model.path out": [f"continue_from={first}", f"model.path={first / 'model'}"],
        "Leave model.reference out": [f"continue_from={first}", "model.reference=tiny"],
        "a new folder outside it": [f"continue_from={first}", f"run_dir={first}"],
        "Name the run itself": [f"continue_from={first / 'model'}"],
        "~nobody-here/a is not": ["continue_from='~nobody-here/a'"],
        "is not a run's folder": [f"continue_from={tmp_path / 'nothing'}"],
        "repeat its own command": [f"continue_from={stopped}"],
        "no effect with task=eval": [f"continue_from={first}", "task=eval"],
    }
    for said, overrides in cases.items():
        with pytest.raises(UserError, match=said):
            configure(*overrides)
    other = shutil.copytree(first / "model", tmp_path / "other")
    with pytest.raises(UserError, match="is not the one that"):
        run(f"continue_from={first}", f"model.path={other}")


@pytest.mark.slow
@pytest.mark.parametrize("final_state", [True, False])
def test_two_sharded_ranks_continue_from_one_process(run, tmp_path, final_state):
    rows = write_rows(tmp_path / "held-out.jsonl", pair_rows(4))
    first = run(*USUAL, f"data.eval_path={rows}", f"train.final_state={final_state}")
    alone = run(f"continue_from={first.folder}")
    launch(tmp_path, f"continue_from={first.folder}", "run_dir=two", "parallel=fsdp", ranks=2)
    assert Result(tmp_path / "two").curve() == pytest.approx(alone.curve(), rel=1e-4)
