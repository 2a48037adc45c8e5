"""Each stage gets the config of the command that would run it alone."""

from dataclasses import replace
from pathlib import Path

import pytest
from hydra import compose, initialize_config_module
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path

from data.errors import UserError
from pipeline.composing import config_or_stages
from pipeline.config.arguments import for_hydra
from pipeline.config.command import Command
from pipeline.config.stage_configs import stages_of
from tests.staged import QuickCommand, perform_quickly
from tests.support import REWARDS, configure

PAIR_LOSS = "mode.loss=mine.py:loss"


def configs(*arguments, command=None):
    command = command or QuickCommand.of(for_hydra(arguments))
    return {stage.name: stage.under(Path("R")) for stage in stages_of(command.compose(), command)}


def by_hand(text):
    return configure(*text.split())


AFTER_SFT = "model.path=R/sft/model"
SERVED = "reward=model reward.path=R/reward/model"
QLORA = "model.lora.rank=4 model.quantization=nf4"
# A command, and for each of its stages the command that does the same.
SAME = {
    "stages=[sft,dpo]": ["mode=sft", f"mode=dpo {AFTER_SFT}"],
    "stages=sft,grpo train.lr=5e-6 mode.beta=0.1": [
        "mode=sft train.lr=5e-6",
        f"mode=grpo train.lr=5e-6 mode.beta=0.1 {AFTER_SFT}",
    ],
    "stages=[sft,dpo] stage.dpo.train.lr=1e-6 train.lr=1e-3 +stage.sft.seed=3 model.revision=v1": [
        "mode=sft train.lr=1e-3 seed=3 model.revision=v1",
        f"mode=dpo train.lr=1e-6 {AFTER_SFT}",
    ],
    "stages=[sft,dpo,kto] mode.loss=simpo mode.gamma=1 mode.beta=2 model.reference=base metric=train/loss": [
        "mode=sft",
        f"mode=dpo mode.loss=simpo mode.gamma=1 mode.beta=2 {AFTER_SFT}",
        "mode=kto mode.beta=2 model.reference=base metric=train/loss model.path=R/dpo/model",
    ],
    f"stages=[dpo,sft] stage.dpo.{PAIR_LOSS} +mode.options.a=1": [
        f"mode=dpo {PAIR_LOSS} +mode.options.a=1",
        "mode=sft model.path=R/dpo/model",
    ],
    "stages=[sft,grpo] callbacks=[a.py:f] stage.grpo.mode.algorithm=a.py:A +mode.options.a=1": [
        "mode=sft callbacks=[a.py:f]",
        f"mode=grpo callbacks=[a.py:f] mode.algorithm=a.py:A +mode.options.a=1 {AFTER_SFT}",
    ],
    "stages=[sft,grpo] task=plan reward=exact sampling.top_p=0.9": [
        "mode=sft task=plan",
        f"mode=grpo task=plan reward=exact sampling.top_p=0.9 {AFTER_SFT}",
    ],
    "stages=[sft,dpo] mode.beta=0.3 stage.dpo.mode.beta=0.1": ["mode=sft", f"mode=dpo {AFTER_SFT}"],
    "stages=[sft,iterative] reward=exact sampling.top_p=0.9 sampling.max_new_tokens=9 train.eval_every=2": [
        "mode=sft sampling.max_new_tokens=9 train.eval_every=2",
        f"mode=iterative reward=exact sampling.top_p=0.9 sampling.max_new_tokens=9 {AFTER_SFT}",
    ],
    "stages=[sft,dpo] data=local data.path=a data.columns.prompt=q +stage.sft.data=ultrachat": [
        "mode=sft data=ultrachat",
        f"mode=dpo data=local data.path=a data.columns.prompt=q {AFTER_SFT}",
    ],
    "stages=[sft,dpo] data=hh data.sources.hh.subset=x stage.sft.data=[local,se] stage.sft.data.path=a": [
        "mode=sft data=[local,se] data.path=a",
        f"mode=dpo data=hh data.sources.hh.subset=x {AFTER_SFT}",
    ],
    "stages=[sft,reward,grpo]": ["mode=sft", f"mode=reward {AFTER_SFT}", f"mode=grpo {SERVED} {AFTER_SFT}"],
    "stages=[reward,iterative] model.path=a model.revision=v1 stage.reward.model=gpt2 reward=exact": [
        "mode=reward model=gpt2",
        "mode=iterative model.path=a model.revision=v1 reward=[exact,model] reward.path=R/reward/model",
    ],
    "stages=[dpo,dpo2] train.eval_every=2 stage.dpo.train.patience=2 stage.dpo2.mode.beta=0.5": [
        "mode=dpo train.eval_every=2 train.patience=2",
        "mode=dpo train.eval_every=2 mode.beta=0.5 model.path=R/dpo/best",
    ],
    "stages=[sft,dpo,dpo2] train.keep_best=true metric=eval/logps/chosen metric_best=highest": [
        "mode=sft train.keep_best=true",
        "mode=dpo train.keep_best=true metric=eval/logps/chosen metric_best=highest model.path=R/sft/best",
        "mode=dpo train.keep_best=true metric=eval/logps/chosen metric_best=highest model.path=R/dpo/best",
    ],
    "stages=[dpo,kto] train.keep_best=true metric=eval/rewards/margins train.max_steps=2 stage.kto.train.epochs=2": [
        "mode=dpo train.keep_best=true metric=eval/rewards/margins train.max_steps=2",
        "mode=kto train.keep_best=true metric=eval/rewards/margins train.epochs=2 model.path=R/dpo/best",
    ],
    f"stages=[sft,dpo] {QLORA}": [f"mode=sft {QLORA}", f"mode=dpo {QLORA} model.path=R/sft/adapter"],
    "experiment=dpo_paper_stages": ["experiment=dpo_paper_sft", f"experiment=dpo_paper {AFTER_SFT}"],
}


@pytest.mark.parametrize("command", SAME)
def test_a_stage_has_the_config_of_its_own_command(command):
    assert list(configs(*command.split()).values()) == list(map(by_hand, SAME[command]))


MISTAKES = {
    "stages=[sft,dop]": "no stage dop. Did you mean dpo",
    "stages=[dpo,dpo]": "Name the second dpo2",
    "stages=[]": "stages is empty",
    "stages=[sft,dpo] +stage.dop.train.lr=1": "no stage dop. Did you mean dpo",
    "stages=[sft,dpo] +stage.dpo2.train.lr=1": "no stage dpo2. Did you mean dpo. The stages are sft, dpo",
    "stages=[sft,dpo] +stage.dpo.train.lrr=1": "In stage.dpo.train.lrr: .* Did you mean train.lr",
    "stages=[sft,dpo] +stages.dpo.train.lr=1": "Did you mean stage.dpo.train.lr",
    "stages=[sft,dpo] +stage.dpo=1": "stage.dpo names no setting",
    "stages=[sft,dpo] +stage.dpo.train.epochs=0": "^Stage dpo: train.epochs=0 is impossible",
    "stages=[sft,dpo] train.epochs=0": "^train.epochs=0 is impossible: it must be above 0.$",
    "stages=[sft,dpo] +stage.sft.mode.beta=0.2": "^Stage sft: mode.beta has no effect",
    "stages=[sft,dpo] +stage.sft.reward=exact": "^Stage sft: A reward has no effect",
    "stages=[sft,dpo] mode.rounds=2": "mode.rounds has no effect",
    "stages=[sft,dpo] reward=exact": "A reward has no effect",
    "stages=[sft,dpo] sampling.top_p=0.5": "sampling.top_p has no effect",
    "stages=[sft,dpo] data=hh data.path=a": "for your own data",
    "stages=[sft,dpo] mode=kto": "mode has no effect with stages",
    "stages=[sft,dpo] +stage.dpo.mode=kto": "name gives its mode",
    "stages=[sft,dpo] +stage.dpo.run_dir=a": "cannot be set for one stage",
    "stages=[sft,dpo] +stage.dpo.model=gpt2": "dpo starts from the model of sft",
    "stages=[sft,dpo] continue_from=a": "continue_from does not go with stages",
    "stages=[sft,dpo] task=eval run_dir=a": "model.path=a/dpo/model",
    f"stages=[dpo,kto] {PAIR_LOSS}": "could be for dpo or kto",
    f"stages=[sft,grpo] {PAIR_LOSS}": "could be for sft or grpo",
    "stages=[sft,grpo] mode.algorithm=a.py:A": "algorithm could be for sft or grpo",
    f"stages=[sft,dpo] {QLORA} stage.dpo.model.lora.rank=8": "would lose most of what it has learned",
    "stages=[reward,grpo] reward=model reward.path=a/b": "reward.path cannot name another",
    "+stage.dpo.train.lr=1": "stage.dpo.train.lr has no effect without stages",
}


@pytest.mark.parametrize("arguments", MISTAKES)
def test_a_mistake_is_refused_before_anything_is_written(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=MISTAKES[arguments]):
        perform_quickly(*arguments.split())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument", "said"),
    [("+stage.dpo.train.lr=fast", "Stage dpo: .*train.lr"), ("+stage.sft.data=ultrachta", "Stage sft: .*ultrachat")],
)
def test_what_hydra_refuses_is_refused_with_its_stage(argument, said):
    with pytest.raises(UserError, match=f"(?s){said}"):
        configs(command=Command.of(["stages=[sft,dpo]", argument]))


def test_a_stages_path_works_as_typed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("données (1), it's [old].csv", "a${b}\\"):
        (tmp_path / name).touch()
        found = configs("stages=[sft,dpo]", "stage.sft.data=local", f"stage.sft.data.path={name}")
        assert found["sft"].data.sources["local"].path == name


def test_a_shared_custom_loss_is_for_the_stage_that_takes_preferences():
    found = configs("stages=[sft,dpo]", PAIR_LOSS)
    assert (found["sft"].mode.loss, found["dpo"].mode.has_custom_loss) == (None, True)


def test_a_shared_key_that_every_stage_replaces_is_warned_of(caplog):
    configs("stages=[sft,dpo]", "seed=1", "stage.sft.seed=2", "stage.dpo.seed=3")
    assert "seed has no effect" in caplog.text


@pytest.mark.slow
def test_a_config_that_was_composed_elsewhere_gives_the_same_stages():
    reward = ["reward=function", f"reward.function={REWARDS}:noisy"]
    overrides = ["stages=[sft,grpo]", "data=hh", "model=tiny", "mode.samples=3", "+stage.sft.data=se", *reward]
    with initialize_config_module("conf", version_base="1.3"):
        raw = compose("config", overrides)
    raw.train.epochs = 2
    found = {stage.name: stage.under(Path("R")) for stage in stages_of(raw, Command.of([]))}
    assert found == configs(*overrides, "train.epochs=2")
    assert (found["grpo"].train.save_every, list(found["grpo"].data.sources)) == (50, ["hh"])


@pytest.mark.slow
def test_an_experiments_settings_for_a_stage_are_overridden_by_the_command(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(
        "# @package _global_\nstages: [sft, dpo]\ntrain: {epochs: 2}\n"
        "stage: {sft: {data: se, train: {epochs: 3, lr: 0.5}}, dpo: {mode.beta: 0.3}}\n"
    )
    path = create_config_search_path("pkg://conf")
    path.prepend("user", f"file://{tmp_path}")

    def mine(*overrides):
        return configs(command=replace(Command.of(["experiment=mine", *overrides]), loader=ConfigLoaderImpl(path)))

    assert list(mine("train.lr=0.1").values()) == [
        by_hand("mode=sft data=se train.epochs=3 train.lr=0.1"),
        by_hand(f"mode=dpo mode.beta=0.3 train.epochs=2 train.lr=0.1 {AFTER_SFT}"),
    ]
    assert mine("stages=[sft]") == {"sft": by_hand("mode=sft data=se train.epochs=3 train.lr=0.5")}


@pytest.mark.parametrize("stages", ["sft,generate", "generate,sft", "generate"])
@pytest.mark.parametrize("task", ["export", "report"])
def test_a_generate_stage_does_not_replace_the_task_of_the_whole_run(stages, task):
    command = QuickCommand.of(for_hydra([f"stages=[{stages}]", f"task={task}", "run_dir=R", "generate.samples=2"]))
    assert config_or_stages(command.compose(), command).task == task
