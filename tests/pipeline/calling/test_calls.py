"""preftune.train, inspect and evaluate against the command's own runs."""

import asyncio
import shutil
from functools import partial

import pandas as pd
import pytest
import torch
from datasets import Dataset, DatasetDict
from torch.nn.functional import logsigmoid

import preftune
from data.errors import UserError
from pipeline.calling.isolation import isolated_job
from pipeline.calling.keywords import CallArguments, Keywords
from pipeline.config.conversion import finalize, resolved
from tests.support import Result, launch, pair_rows, snapshot


def config_of(*overrides, task=None, **keywords):
    return finalize(resolved(CallArguments(task, overrides, Keywords(**keywords)).command().compose()))


def test_a_frame_and_a_loss_function_train_what_a_file_and_the_named_loss_do(call, run):
    def mine(chosen, rejected, mode):
        return -logsigmoid(mode.beta * (chosen.log_ratio - rejected.log_ratio))

    expected = run("train.batch_size=4", "train.layout=padded", "data.sources.local.chat=true", rows=pair_rows(8))
    found = call(data=pd.DataFrame(pair_rows(8), index=range(20, 12, -1)), loss=mine, run_dir="a")
    assert [line["train/loss"] for line in found.metrics] == pytest.approx(expected.curve(), abs=1e-6)
    torch.testing.assert_close(Result(found.folder).weights(), expected.weights())
    assert found.model_path == found.folder / "model" and found.folder.is_absolute()
    assert found.summary == Result(found.folder).summary and found.config["mode"]["loss"] == "<loss>:mine"


def test_a_repeated_call_returns_the_run_and_other_rows_or_code_do_not_pass_for_it(call, tmp_path, caplog):
    def loss_with(margin):
        return lambda chosen, rejected, mode: (margin - chosen.log_ratio + rejected.log_ratio) ** 2

    first = call(loss=loss_with(1), run_dir="a")
    before = snapshot(first.folder)
    shutil.rmtree(tmp_path / "cache")
    assert call(loss=loss_with(1), data=Dataset.from_list(pair_rows(8)), run_dir=tmp_path / "a") == first
    assert "has changed" not in caplog.text
    call(loss=loss_with(3), run_dir="a")
    assert "The code of mode.loss has changed" in caplog.text
    with pytest.raises(UserError, match=r"(?s)data\.path was <data>:.*another run_dir"):
        call(loss=loss_with(1), data=pair_rows(8)[::-1], run_dir="a")
    assert snapshot(first.folder) == before
    assert [run.metrics[0]["train/loss"] for run in (first, call(loss=loss_with(3)))] == pytest.approx([1, 9], abs=1e-3)


@pytest.mark.slow
def test_a_later_job_finds_the_rows_and_asks_for_the_function(call, tmp_path):
    def squared(chosen, rejected, mode):
        return (1 - chosen.log_ratio + rejected.log_ratio) ** 2

    first = call("train.save_every=2", loss=squared, run_dir="a")
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(UserError, match=r"does not store functions.*loss=squared"):
        call("continue_from=a", data=None, run_dir="b")
    assert call("continue_from=a", data=None, loss=squared, run_dir="b").summary["steps"] == 4
    assert call("task=export", "checkpoint=a/checkpoints/step-2", data=None, run_dir="a") == first
    assert (first.folder / "exports" / "step-2" / "model" / "model.safetensors").exists()


def test_rows_live_in_the_run_and_move_with_it(call, tmp_path):
    call("mode=sft", "train.max_steps=1", run_dir="a")
    shutil.rmtree(tmp_path / "cache")
    (copy,) = [path for path in tmp_path.rglob("*.jsonl") if b"Yes, " in path.read_bytes()]
    assert copy.parent == tmp_path / "a" / "rows"
    (tmp_path / "a").rename(tmp_path / "moved")
    later = call("continue_from=moved", data=None, run_dir="b")
    assert later.summary["steps"] == 3 and (later.folder / "rows" / copy.name).exists()


@pytest.mark.slow
def test_two_ranks_share_the_copy_of_their_rows(tmp_path):
    (script := tmp_path / "both.py").write_text(
        "import preftune\n"
        "usual = 'model=tiny mode=sft train.max_steps=1 train.show_replies=0 data.eval_fraction=0'.split()\n"
        f"preftune.train(*usual, 'metric=train/loss', data={pair_rows(8)!r}, run_dir='a')\n"
        "preftune.train('continue_from=a', run_dir='b')\n"
    )
    launch(tmp_path, script=script, ranks=2)
    assert Result(tmp_path / "b").summary["steps"] == 2 and len(list(tmp_path.glob("?/rows/*"))) == 2


def test_a_call_leaves_the_keys_that_it_does_not_give_to_the_run():
    with isolated_job():
        assert "train.lr" in config_of("mode=sft").auto


def test_each_kind_of_callable_is_a_term_even_under_a_running_event_loop(call):
    class Constant:
        async def __call__(self, completions, **others):
            return [3.0] * len(completions)

    async def waits(prompts, replies):
        await asyncio.sleep(0)
        return [5.0] * len(replies)

    def scaled(prompts, replies, factor):
        return [factor] * len(replies)

    rewards = [lambda p, r: [1.0] * len(r), lambda p, r: [2.0] * len(r), Constant(), waits, partial(scaled, factor=7.0)]

    async def cell():
        return call("mode=grpo", "train.max_steps=1", "reward.terms.waits.weight=100", reward=rewards)

    run = asyncio.run(cell())
    assert list(run.summary["rewards"]) == ["lambda", "lambda_2", "Constant", "waits", "scaled"]
    assert run.metrics[0]["train/reward"] == pytest.approx(1 + 2 + 3 + 500 + 7)


def test_evaluate_measures_every_row_and_inspect_names_a_row_by_its_position(call, caplog):
    evaluated = call(by=preftune.evaluate)
    assert (evaluated.summary["data"]["eval"]["examples"], evaluated.model_path) == (8, None)
    rows = pair_rows(8)
    rows[5]["chosen"] = rows[5]["rejected"]
    assert call(by=preftune.inspect, data=rows).summary["data"]["train"]["examples"] == 7
    assert "first at `data`, row 5 (counting from 0)" in caplog.text


def test_a_dict_of_splits_gives_the_training_and_the_held_out_rows():
    train, test, other = (Dataset.from_list(pair_rows(count)) for count in (3, 4, 5))
    splits = DatasetDict(train=train, test=test)
    assert config_of(data=splits).data == config_of(data=train, eval_data=test).data
    assert config_of(data=splits, eval_data=other).data == config_of(data=train, eval_data=other).data
    assert config_of(task="eval", data=splits).data == config_of(task="eval", data=test).data


@pytest.mark.parametrize("name", ["a b,c=d.jsonl", "${x}.jsonl", "it's[1].jsonl", "null", "1.10", "back\\"])
def test_a_path_stays_the_text_that_it_is(name, tmp_path):
    config = config_of(data=name, eval_data=tmp_path / name, run_dir=name)
    assert (config.data.sources["local"].path, config.data.eval_path) == (name, str(tmp_path / name))
    assert config.run_dir == name


def test_a_recipe_keeps_its_weight_for_a_function_and_its_held_out_share(tmp_path):
    (recipe := tmp_path / "mine.yaml").write_text("reward.terms.len.weight: -1\ndata.eval_fraction: 0.25\n")
    config = config_of(recipe, task="eval", data="rows.jsonl", reward=[len, "brevity"])
    assert {name: term.weight for name, term in config.reward.terms.items()} == {"brevity": 1, "len": -1}
    assert (config.data.path, config.data.eval_path) == ("rows.jsonl", None)


@pytest.mark.parametrize("presets", [[], pytest.param(["brevity"], marks=pytest.mark.slow)])
def test_a_function_that_is_given_again_to_continue_keeps_its_weight_and_the_other_terms(call, presets):
    def one(prompts, replies):
        return [1.0] * len(replies)

    first = call("mode=grpo", "train.max_steps=1", "reward.terms.one.weight=0.5", reward=[one, "brevity"], run_dir="a")
    assert call("continue_from=a", reward=[one, *presets]).config["reward"] == first.config["reward"]


def test_a_run_takes_the_folder_of_its_inspection(call):
    call(by=preftune.inspect, run_dir="a")
    run = call(run_dir="a")
    assert run.model_path and (run.folder / "attempts" / "1" / "examples.jsonl").exists()


def test_an_evaluation_gives_the_template_the_options_of_the_models_run(call, tmp_path):
    turn = "{% for m in messages %}[{{ tone }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    (tmp_path / "own.jinja").write_text(turn + "{% if add_generation_prompt %}[{{ tone }}]{% endif %}")
    trained = call(
        "data.chat=true", "data.template=own.jinja", "+data.template_options.tone=curt", eval_data=pair_rows(8)
    )
    measured = call(f"model.path={trained.folder}", "data.chat=true", by=preftune.evaluate)
    assert measured.summary["eval"]["logps/chosen"] == pytest.approx(trained.summary["eval"]["logps/chosen"], abs=1e-4)


def test_keywords_take_presets_and_replace_an_experiments_choice():
    config = config_of("experiment=sums", data="hh", reward=["math", len, "mine.py:score"])
    assert (list(config.data.sources), list(config.reward.terms)) == (["hh"], ["math", "len", "score"])
    assert list(config_of("mode=grpo", "reward=exact", reward={"my term": len}).reward.terms) == ["exact", "my_term"]
    assert config_of(loss="ipo").mode.loss == "ipo"


@pytest.mark.parametrize(
    ("overrides", "keywords", "said"),
    [
        (["-m", "mode.beta=0.1,0.2"], {}, "in a loop"),
        (["hydra.mode=MULTIRUN"], {}, "in a loop"),
        (["mode.beta=0.1,0.2"], {}, "For a sweep, loop"),
        (["--cfg"], {}, "is for the command"),
        (["train.lr=[1"], {}, "cannot be parsed"),
        (["train.lr=fast"], {}, "train.lr"),
        (["run_dir=${nothing}"], {}, "nothing"),
        (["train.learning_rate=1"], {}, "Did you mean train.lr"),
        (["mode=dpo model=tiny"], {}, "argument of its own"),
        (["mode=dop"], {}, "dop"),
        (["train.epochs=0"], {}, "above 0"),
        (["rows.csv"], {}, "data=PATH"),
        ([["mode=dpo"]], {}, r"\*overrides"),
        (["task=chat"], {}, "terminal"),
        (["task=export"], {"run_dir": "nowhere"}, "not in a run's folder"),
        (["task=plan"], {"by": preftune.inspect}, "This call is task=inspect"),
        (["run_dir=a"], {"run_dir": "b"}, "set the same thing"),
        (["data=hh"], {}, r"data=\[hh,local\]"),
        ([], {"data": "missing.jsonl"}, "does not exist"),
        ([], {"reward": [1.0]}, "without calling it"),
        ([], {"reward": "brevty"}, "a preset's name outside a dict: brevity,"),
        ([], {"reward": len}, "no effect in mode=dpo"),
        ([], {"loss": dict}, "an instance"),
        ([], {"loss": lambda chosen: chosen}, r"It must take \(chosen, rejected, mode\)"),
    ],
)
def test_a_mistake_raises_a_user_error_and_leaves_no_run(overrides, keywords, said, call, tmp_path):
    with pytest.raises(preftune.UserError, match=said):
        call(*overrides, **keywords)
    assert not [*tmp_path.glob("**/summary.json"), *tmp_path.glob("**/*.jsonl")]


def test_load_refuses_what_is_no_path():
    with pytest.raises(preftune.UserError, match="None is not a path"):
        preftune.load(None)
