"""A run's folder, given where a setting expects a model."""

import json
import shutil

import pytest

from data.errors import UserError
from pipeline.runs.ref import run_that_saved
from pipeline.setup.named_runs import model_of, resolve_run_paths
from tests.support import ROOT, configure

FINISHED = ROOT / "tests" / "released" / "v1" / "runs" / "finished"


def stored(folder, *models, **summary):
    """A finished run with these model folders, and these changes to its summary."""
    for name in (".", *models):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name in models:
        (folder / name / "config.json").touch()
    shutil.copy(FINISHED / "config.yaml", folder)
    (folder / "summary.json").write_text(json.dumps(json.loads((FINISHED / "summary.json").read_text()) | summary))
    return folder


def staged(root, *names):
    (root / "stages.json").write_text(json.dumps({"format_version": 1, "stages": names}))
    return str(root)


def test_each_key_that_names_a_model_takes_a_run(tmp_path):
    policy, scorer = stored(tmp_path / "a", "model"), stored(tmp_path / "b", "model", mode="reward")
    named = (f"model.path={policy}", f"model.reference={FINISHED}", "reward=model", f"reward.path={scorer}")
    config = resolve_run_paths(configure("task=eval", *named))
    found = config.model.path, config.model.reference, config.reward.terms["model"].path
    assert found == tuple(str(folder / "model") for folder in (policy, FINISHED, scorer))


@pytest.mark.parametrize("path", ["tiny", "owner/name", str(FINISHED / "model"), str(ROOT / "docs")])
def test_any_other_path_stays(path):
    assert model_of(path, "model.path") == path


def test_a_model_belongs_to_a_run_only_in_the_folders_that_the_run_writes(tmp_path):
    names = ("model", "best/adapter", "exports/step-2/model", "mine/model")
    stored(tmp_path, *names)
    assert [bool(run_that_saved(str(tmp_path / name))) for name in names] == [True, True, True, False]


def test_the_best_model_is_taken_and_named_beside_the_last(tmp_path, capsys):
    stored(tmp_path, "model", "best", best={"step": 3, "metric": "eval/loss", "value": 0.5, "eval": {}})
    assert model_of(str(tmp_path), "model.path") == str(tmp_path / "best")
    assert (
        f"step 3, which had the best eval/loss. The last step's model is {tmp_path / 'model'}"
        in capsys.readouterr().out
    )


def test_a_staged_run_gives_its_last_policy_or_its_reward_model_once_all_stages_have_run(tmp_path):
    for name in ("sft", "dpo", "reward"):
        stored(tmp_path / name, "model", mode=name)
    root = staged(tmp_path, "sft", "dpo", "reward")
    assert model_of(root, "model.path") == str(tmp_path / "dpo" / "model")
    assert model_of(root, "reward.path", reward=True) == str(tmp_path / "reward" / "model")
    with pytest.raises(UserError, match=f"kto of .* has not started.*model.path={tmp_path / 'sft'}"):
        model_of(staged(tmp_path, "sft", "kto"), "model.path")


@pytest.mark.parametrize(
    ("models", "summary", "said"),
    [
        ((), {}, "model is missing"),
        ((), {"task": "eval"}, "saves no model"),
        ((), {"status": "interrupted"}, "no weights yet .it is interrupted"),
    ],
)
def test_a_run_without_a_model_is_refused(tmp_path, models, summary, said):
    with pytest.raises(UserError, match=said):
        model_of(str(stored(tmp_path, *models, **summary)), "model.path")


def test_a_sweep_is_refused_with_one_of_its_jobs(tmp_path):
    with pytest.raises(UserError, match=f"such as {stored(tmp_path / 'job', 'model')}"):
        model_of(str(tmp_path), "model.path")


def test_an_export_belongs_to_its_run(tmp_path):
    stored(tmp_path, "exports/step-2/model")
    assert run_that_saved(str(tmp_path / "exports/step-2/model")).folder == tmp_path
