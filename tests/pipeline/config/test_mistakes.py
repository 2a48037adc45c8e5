"""A user's mistake ends with its cause and its remedy, before any weights load."""

import pytest
from transformers import AutoModelForCausalLM

from data.errors import UserError
from tests.support import configure, launch
from trainers.models import tiny
from trainers.models.files import ModelFiles


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(ModelFiles, "weights", lambda *_, **__: pytest.fail("weights were loaded"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+train.learning_rate=1", r"no setting train\.learning_rate"),
        ("+data.sources.mine.pth=a", "Did you mean path"),
        ("train.batch_size=0", "at least 1"),
        ("train.lr=-1", "at least 0"),
        ("train.lr=nan", "not a finite number"),
        ("train.schedule=cosin", "constant, linear, cosine"),
        ("mode.beta=0", "above 0"),
        ("train.betas=[0.9]", "Give two numbers"),
        ("train.betas=[0.9,1]", "Give two numbers"),
        ("mode=sft mode.beta=0.2", "no effect with mode=sft"),
        ("mode.gamma=1", r"no effect with mode\.loss=sigmoid"),
        ("+mode.options.alpha=1", "a custom loss or algorithm"),
        ("mode.balance=true", "no effect with mode=dpo"),
        ("task=report", "Set run_dir"),
        ("mode.loss=ipo mode.label_smoothing=0.1", r"no effect with mode\.loss=ipo"),
        ("data.max_length=64 data.max_prompt_length=64", "no room for a completion"),
        ("data.chat=maybe", "auto, true, false"),
        ("data=hh data.path=mine.jsonl", r"data=\[hh,local\]"),
        ("data=local", r"Set data\.path"),
        ("data=[hh,shp] data.sources.hh.weight=1", r"data\.sources\.shp\.weight"),
        ("model.lora.alpha=4", r"set model\.lora\.rank"),
        ("mode=iterative data=hh", "needs a reward"),
        ("mode=iterative mode.samples=1", "2 or more"),
        ("mode=iterative mode.processor=rs mode.min_gap=1", "no effect"),
        ("mode=iterative reward=model", r"needs reward\.path"),
        ("sampling.temperature=0.5", "no effect without a reward"),
        ("mode=iterative train.eval_every=5", "evaluates after each round"),
        ("task=eval callbacks=[mine.py:watch]", "callbacks has no effect with task=eval"),
        ("mode=grpo mode.kl=exact", r"no effect with mode\.beta=0"),
        ("mode=grpo mode.importance_cap=2", "no effect with the built-in sampler"),
        ("model.save_merged=false", "no effect without adapters"),
        ("model.reference_revision=v1", r"no effect without model\.reference"),
        ("task=export run_dir=a hub.private=false", r"no effect without hub\.id"),
        ("checkpoint=a", "it is for task=export"),
        ("reward=brevity", "no effect in mode=dpo"),
    ],
)
def test_an_impossible_setting_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        configure(*overrides.split())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.path=absent.jsonl", r"absent\.jsonl"),
        ("model.path=./absent/model", "is not a folder"),
        ("train.batch_size=17 train.drop_last=true", "16 training examples, fewer than one batch"),
        ("data.max_length=5000", r"Set data\.max_length=4096"),
        ("mode.loss=sigmod", "Choose one of: sigmoid"),
        ("mode=kto train.batch_size=1", "2 or more"),
        ("data=demo mode=iterative mode.loss=orpo mode.reference=previous", r"Leave mode\.reference out"),
        ("mode=sft model.reference=tiny", "mode=sft uses no reference"),
        ("mode.loss=simpo model.reference=tiny", r"mode\.loss=simpo uses no reference"),
    ],
)
def test_a_run_that_cannot_work_is_refused(run, no_weights, overrides, message):
    with pytest.raises(UserError, match=message):
        run(*overrides.split())


def test_a_reference_with_another_vocabulary_is_refused(run, no_weights, tmp_path):
    tokenizer = tiny.tiny_tokenizer()
    tokenizer.add_tokens(["extra"])
    tokenizer.save_pretrained(tmp_path / "other")
    tiny.tiny_config().save_pretrained(tmp_path / "other")
    with pytest.raises(UserError, match="another vocabulary"):
        run(f"model.reference={tmp_path / 'other'}")


def test_a_model_folder_with_parts_missing_is_refused(run, tmp_path):
    folder = tmp_path / "partial"
    model = tiny.tiny_model(AutoModelForCausalLM, tiny.tiny_config())
    model.model.save_pretrained(folder)
    with pytest.raises(UserError, match="tokenizer"):
        run(f"model.path={folder}")
    tiny.tiny_tokenizer().save_pretrained(folder)
    with pytest.raises(UserError, match=r"lm_head\.weight, which would start at random"):
        run(f"model.path={folder}")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickled weights are not loaded"):
        run(f"model.path={folder}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.lrr=1", "train.lr"),
        ("train.lr=fast", "fast"),
        ("mode=dop", "dpo"),
        ("train.epochs=0", "above 0"),
        ("model.path=nobody/nothing", "nobody/nothing"),
    ],
)
def test_the_command_fails_without_a_traceback_and_leaves_no_folder(overrides, message, tmp_path):
    done = launch(tmp_path, overrides, check=False)
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.glob("outputs/*"))
