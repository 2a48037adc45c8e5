"""A YAML file stands for the command that has its settings."""

import pytest

from data.errors import UserError
from pipeline.config.arguments import for_hydra
from tests.pipeline.config.test_stage_configs import configs
from tests.support import ROOT, configure

STAGED = """
stages: [sft, dpo]
model.path: mine
model.revision: v1
data: local
data.path: pairs.csv
train: &both
  epochs: 2
  lr: 1e-4
stage:
  sft:
    data: [se, hh]
    data.max_length: 99
    train: {<<: *both, lr: 3e-5}
  dpo:
    mode: {beta: 0.2}
"""
SHARED = "model.path=mine model.revision=v1 data=local data.path=pairs.csv train.epochs=2 train.lr=1e-4"
OF_SFT = "stage.sft.data=[se,hh] stage.sft.data.max_length=99 stage.sft.train.lr=3e-5"


@pytest.fixture
def recipe(tmp_path):
    def write(text, name="my recipe.yaml"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize(
    ("on_top", "same"),
    [
        ("seed=1", f"stages=[sft,dpo] seed=1 {SHARED} {OF_SFT} stage.dpo.mode.beta=0.2"),
        ("stages=[sft] stage.sft.train.lr=1", f"stages=[sft] {SHARED} {OF_SFT} stage.sft.train.lr=1"),
        (
            "model=tiny data=demo train.lr=1 mode.beta=3",
            "stages=[sft,dpo] model=tiny train.epochs=2 train.lr=1 mode.beta=3 stage.sft.data.max_length=99",
        ),
    ],
)
def test_a_file_with_stages_is_overridden_by_the_command(on_top, same, recipe):
    assert configs(*on_top.split(), recipe(STAGED)) == configs(*same.split())


def test_a_later_file_goes_over_an_earlier_one(recipe):
    small = recipe("stages: null\nmode: kto\nmodel: tiny\n", "small.yml")
    expected = configure(
        "mode=kto", "model=tiny", "data=local", "data.path=pairs.csv", "train.epochs=2", "train.lr=1e-4"
    )
    assert configure(*for_hydra([recipe(STAGED), small])) == expected


def test_text_stays_as_it_is_written(recipe, monkeypatch):
    monkeypatch.setenv("PLACE", "there")
    text = (
        "mode: grpo\nrun_dir: 1.10\ncache_dir: ${oc.env:PLACE}/c\nreward: judge\nreward.url: http://127.0.0.1:1/v1\n"
        "reward.model: 'null'\nreward.rubric: |\n  Be kind, it's \"née\" \\\n  [brief]\n"
        "data:\n  sources: {a: {path: x=1.csv}}\n  votes: {good: [yes, 05]}\n  template_options: {think: false}\n"
    )
    config = configure(*for_hydra([recipe(text)]))
    assert (config.run_dir, config.cache_dir, config.reward.model) == ("1.10", "there/c", "null")
    assert config.reward.rubric == 'Be kind, it\'s "née" \\\n[brief]\n'
    assert {name: source.path for name, source in config.data.sources.items()} == {"a": "x=1.csv"}
    assert (config.data.votes.good, config.data.template_options) == (["yes", "05"], {"think": False})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sums", "iterative_ultrafeedback"])
def test_a_copy_of_a_shipped_experiment_is_a_recipe(name):
    path = ROOT / "conf" / "experiment" / f"{name}.yaml"
    assert configure(*for_hydra([f"experiment={path}"])) == configure(f"experiment={name}")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("seed: 1\ntrain:\n  learning_rate: 1\n", r"recipe.yaml, line 3: .* Did you mean train.lr"),
        ("stage:\n  dop:\n    seed: 1\n", "line 3: There is no stage dop. Did you mean dpo"),
        ("train.lr: 1\ntrain: {lr: 2}\n", "line 2: train.lr is set twice"),
        ("data: local\ndata:\n  path: a\ndata: hh\n", "line 4: data is set twice"),
        ("stages:\n- sft: {train.lr: 1}\n", "line 2: stages takes a list of names.*under `stage:`"),
        ("a: [1\n", r"(?s)is not valid YAML.*line 1"),
        ("train.lr=1\n", "holds no settings"),
        ("seed: !!python/name:os.getcwd\n", "line 1: could not determine a constructor"),
        ("load_best_model_at_end: true\n", "Did you mean train.keep_best"),
        ("train: &a\n  x: *a\n", "line 1: this anchor refers to itself"),
        ("seed: 1\ntrain.betas: &a [*a]\n", "line 2: this anchor refers to itself"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "aliases are expanded"),
        ("seed: 2020-13-45\n", "line 1: month"),
        ("report_to: mlflow\n", "Did you mean trackers or wandb.mode"),
    ],
)
def test_a_mistake_in_a_file_is_refused_with_its_line(text, said, recipe):
    with pytest.raises(UserError, match=said):
        for_hydra([recipe(text)])


def test_an_empty_section_sets_nothing(recipe):
    assert for_hydra([recipe("seed: 1\ntrain:\n  # lr: 1\nmodel.lora:\nstage:\n  dpo:\n")]) == ["++seed=1"]


def test_a_missing_file_is_refused_and_a_value_that_ends_in_yaml_is_none(tmp_path):
    with pytest.raises(UserError, match=r"nowhere\.yaml cannot be read"):
        for_hydra([str(tmp_path / "nowhere.yaml")])
    assert for_hydra(["run_dir=a.yaml"]) == ["run_dir=a.yaml"]
