"""What is typed on the command line reaches the run as it was meant."""

import shutil
from operator import attrgetter

import pytest
from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from data.errors import UserError
from pipeline.config.arguments import for_hydra
from pipeline.config.conversion import config_from_values, escaped
from pipeline.runs.stored import read_config
from tests.support import Result, configure, launch

QUICK = ("model=tiny", "mode=sft", "train.max_steps=1", "data.max_eval_examples=0")
NAMES = ["données.jsonl", "votes (1).jsonl", "a=1,b=2/model", "x,y", "it's", "[old]", "{a:b}", "f(x)", "1.10", "a${b}"]
NAMES += ["a${b", "数据 #1 & more!", "back\\ slash"]
KEYS = {
    "data.path": ["data=local"],
    "data.eval_path": ["data=local", "data.path=a"],
    "data.template": [],
    "model.path": [],
    "model.reference": [],
    "reward.path": ["mode=iterative", "reward=model"],
    "run_dir": [],
    "cache_dir": [],
    "checkpoint": ["task=export"],
}


@pytest.fixture
def names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in NAMES:
        (tmp_path / name).mkdir(parents=True)
    return NAMES


@pytest.mark.parametrize("key", KEYS)
def test_a_path_works_as_typed(key, names):
    for name in names if key in ("data.path", "run_dir") else names[:3]:
        assert attrgetter(key)(configure(*for_hydra([*KEYS[key], f"{key}={name}"]))) == name


def test_a_list_of_text_needs_no_quotes_either():
    config = configure(*for_hydra(["+data.sources.mine.path=a", "+data.sources.mine.sheets=[Février, May (2),'a,b']"]))
    assert config.data.sources["mine"].sheets == ["Février", "May (2)", "a,b"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("good", ["good"]),
        ("Très bien", ["Très bien"]),
        ("4,5", ["4", "5"]),
        ("[null,ok]", ["null", "ok"]),
        ("null", None),
    ],
)
def test_a_list_of_text_needs_no_brackets_and_may_hold_the_word_null(typed, meant):
    assert configure(*for_hydra([f"data.votes.good={typed}"])).data.votes.good == meant


def test_a_key_in_a_long_section_is_not_taken_for_another_trainers_short_one():
    with pytest.raises(UserError, match="Its neighbours: prompt") as raised:
        for_hydra(["data.columns.toys=x"])
    assert "lora" not in str(raised.value)


def test_sources_functions_columns_and_new_folders_work_as_typed(names, monkeypatch):
    monkeypatch.setenv("WHERE", "/there")
    typed = ["+data.sources.mine.path=a=1,b=2/model", "+data.sources.mine.columns.prompt=Question (posée)"]
    typed += ["mode.loss=x,y:f", "run_dir=new, (2)", "cache_dir=${oc.env:WHERE}/é", "model.path=~/modèle"]
    config = configure(*for_hydra(typed))
    source = config.data.sources["mine"]
    assert (source.path, source.columns.prompt, config.mode.loss) == ("a=1,b=2/model", "Question (posée)", "x,y:f")
    assert (config.run_dir, config.cache_dir, config.model.path) == ("new, (2)", "/there/é", "~/modèle")


@pytest.mark.parametrize(
    "values",
    [["données.jsonl", "votes (1).jsonl"], ["a=1,b=2/model", "x,y", "owner/hub-id"], ["absent", "é"], ["it's", "1.10"]],
)
def test_a_comma_still_sweeps(values, names):
    (override,) = OverridesParser.create().parse_overrides(for_hydra(["-m", f"model.path={','.join(values)}"])[1:])
    assert [configure(f"model.path={value}").model.path for value in override.sweep_string_iterator()] == values


@pytest.mark.parametrize(
    "argument",
    [
        "data.path='a b.jsonl','c,d.jsonl'",
        "data.path=choice(a.jsonl,conf,b.jsonl)",
        "data.path=a\\,b.jsonl",
        "data.path=${oc.env:A,b}/c",
        "data.path=logs/*.jsonl",
        "mode.loss=ipo,hinge",
        "model.reference=null,a/b",
        "data.path=a.jsonl, b.jsonl",
        "model.reference=null",
        "model.lora.targets=[q_proj,v_proj]",
        "+data.template_options.enable_thinking=false",
        "train.lr=tag(log,interval(1e-6,1e-4))",
        "run_dir=2024",
        "data=[hh,shp]",
        "hydra/launcher=submitit_local",
        "~data.sources.hh",
    ],
)
def test_what_hydra_reads_correctly_is_left_alone(argument):
    assert for_hydra(["data=local", argument]) == ["data=local", argument]
    assert for_hydra(["-m", "data=local", argument]) == ["-m", "data=local", argument]


@pytest.mark.parametrize("flags", ["-m", "--multirun", "--cfg job", "-m --resolve", "--config-name=config"])
def test_flags_may_stand_between_overrides(flags):
    options = get_args_parser().parse_args(for_hydra(["seed=1", *flags.split(), "mode=kto"]))
    assert options.overrides == ["seed=1", "mode=kto"]
    assert vars(options) == vars(get_args_parser().parse_args([*flags.split(), "seed=1", "mode=kto"]))


@pytest.mark.slow
def test_a_sweep_runs_over_odd_files_and_its_model_can_be_named_under_accelerate(tmp_path, pairs):
    for name in ("données.jsonl", "votes (1).jsonl"):
        shutil.copy(pairs, tmp_path / name)
    swept = ("data=local", "data.path=données.jsonl,votes (1).jsonl", "run_dir=é, \\${oc.env:HOME}")
    launch(tmp_path, "-m", *QUICK, *swept)
    jobs = sorted(path.parent for path in (tmp_path / "é, ${oc.env:HOME}").glob("*/model"))
    assert {read_config(job / "config.yaml").data.path for job in jobs} == {"données.jsonl", "votes (1).jsonl"}
    launch(tmp_path, *QUICK, f"model.path={jobs[0]}/model", "run_dir=next (1)", ranks=2)
    assert read_config(tmp_path / "next (1)" / "config.yaml").model.path == f"{jobs[0]}/model"


@given(st.text("\\${}a:", max_size=8))
def test_text_is_never_interpolated_twice(text):
    assert config_from_values({"data": {"template_options": {"note": text}}}).data.template_options == {"note": text}


def test_an_escaped_interpolation_stays_text_through_a_restart(run, stop_at, pairs):
    path = pairs.rename(pairs.with_name("${oc.env:HOME}.jsonl"))
    settings = (f"data.path={escaped(str(path))}", "train.batch_size=4", "train.save_every=1")
    stop_at(3, *settings)
    result = run(*settings, folder="stopped")
    assert read_config(result.folder / "config.yaml").data.sources["local"].path == str(path)
    assert Result(result.folder).summary["steps"] == 4


@pytest.mark.parametrize(
    ("argument", "meant"),
    [
        ("train.learning_rate=1e-5", "train.lr"),
        ("+train.learning_rate=1e-5", "train.lr"),
        ("learning_rate=1e-5", "train.lr"),
        ("--learning-rate=1e-5", "train.lr"),
        ("train.learningrate=1", "train.lr"),
        ("lr=1", "train.lr"),
        ("train.num_train_epochs=2", "train.epochs"),
        ("train.beta=0.2", "mode.beta"),
        ("trian.max_steps=2", "train.max_steps"),
        ("model.lora.r=8", "model.lora.rank"),
        ("model_name_or_path=a/b", "model.path"),
        ("output_dir=out", "run_dir"),
        ("mode.loss_type=ipo", "mode.loss"),
        ("data.sources.demo.wieght=2", "weight"),
    ],
)
def test_an_unknown_key_is_answered_with_the_one_that_was_meant(argument, meant):
    with pytest.raises(UserError, match=rf"Did you mean {meant}\?"):
        configure(*for_hydra([argument]))


def test_the_command_does_not_advise_a_plus_for_an_unknown_key(tmp_path):
    done = launch(tmp_path, "train.learning_rate=1e-5", check=False)
    assert (done.returncode, "Did you mean train.lr?" in done.stderr, "+" in done.stderr) == (1, True, False)
