"""A data file needs no `data=local`."""

import pytest

from pipeline.config.arguments import for_hydra
from pipeline.config.command import Command
from pipeline.job import perform
from pipeline.runs.stored import read_config
from tests.pipeline.config.test_stage_configs import configs
from tests.support import configure, pair_rows, write_rows


def paths(config):
    return {name: source.path for name, source in config.data.sources.items()}


@pytest.mark.parametrize(
    "arguments",
    [
        "data.path=a.csv",
        "data.path=a.csv data.sources.local.split=dev",
        "task=eval data.eval_path=a.csv",
        "experiment=sums data.path=a.csv",
    ],
)
def test_a_path_alone_is_the_only_source(arguments):
    assert paths(configure(*for_hydra(arguments.split()))) == {"local": "a.csv"}


@pytest.mark.parametrize("arguments", ["data=[hh,local] data.path=a", "data.path=null", "data.eval_path=a"])
def test_nothing_is_implied_beside_a_choice_or_without_rows_to_train_on(arguments):
    assert for_hydra(arguments.split()) == arguments.split()


@pytest.mark.parametrize(
    ("recipe", "typed", "sources"),
    [
        ("data.path: a.csv", [], ["local"]),
        ("data.path: a.csv", ["data=hh"], ["hh"]),
        ("data: hh", ["data.path=a.csv"], ["local"]),
        ("data: [hh, local]", ["data.path=a.csv"], ["hh", "local"]),
        ("data: {path: a.csv, sources: {more: {path: b.csv}}}", [], ["local", "more"]),
    ],
)
def test_a_path_works_in_and_over_a_recipe(recipe, typed, sources, tmp_path):
    (tmp_path / "mine.yaml").write_text(recipe)
    assert list(paths(configure(*for_hydra([str(tmp_path / "mine.yaml"), *typed])))) == sources


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("data=hh stage.dpo.data.path=a", "data=hh stage.dpo.data=local stage.dpo.data.path=a"),
        ("data.path=a stage.sft.data=hh", "data=local data.path=a stage.sft.data=hh"),
    ],
)
def test_a_path_works_for_stages(short, long):
    assert configs("stages=[sft,dpo]", *short.split()) == configs("stages=[sft,dpo]", *long.split())


def test_a_sweep_has_the_same_jobs_with_and_without_the_preset():
    assert for_hydra(["-m", "data.path=a,b"]) == ["-m", "data=local", "data.path=a,b"]


def test_a_run_on_a_preset_continues_on_a_file(run, tmp_path):
    first = run("data=demo", "train.max_steps=1", "data.max_examples=8", "data.max_eval_examples=0")
    path = write_rows(tmp_path / "more.jsonl", pair_rows(8))
    typed = [f"continue_from={first.folder}", f"data.path={path}", "data.eval_fraction=0", "train.max_steps=2"]
    command = Command.of(for_hydra([*typed, f"run_dir={tmp_path / 'next'}", f"cache_dir={tmp_path / 'cache'}"]))
    perform(command.compose(), command)
    assert paths(read_config(tmp_path / "next" / "config.yaml")) == {"local": str(path)}
