from pathlib import Path

import pytest
import yaml

from data.errors import UserError
from pipeline.reporting.comparison import sweep_table
from pipeline.reporting.results import result_metric
from pipeline.runs.folders import job_path, new_folder
from pipeline.runs.stored import StoredRun
from pipeline.runs.summary import Best, Summary
from tests.support import Result, configure, launch

SLOW = pytest.mark.slow
QUICK = ("model=tiny", "train.max_steps=2", "data.max_eval_examples=2", "train.show_replies=0")


def jobs(root):
    return [Result(path.parent) for path in sorted(root.glob("*/summary.json"))]


@pytest.mark.slow
def test_a_sweep_passes_a_failed_job_and_can_be_run_again(tmp_path):
    arguments = ("-m", *QUICK, "run_dir=sweep", "train.lr=1e-3,1e30,1e-4", "train.max_steps=3")
    first = launch(tmp_path, *arguments, check=False)
    assert first.returncode == 1
    assert "Traceback" not in first.stderr
    assert [job.summary["status"] for job in jobs(tmp_path / "sweep")] == ["finished", "finished", "failed"]
    table = [line.split() for line in first.stdout.rpartition("Jobs in")[2].splitlines()[1:5]]
    assert [row[:2] for row in table] == [
        ["train.lr", "status"],
        ["0.0001", "finished"],
        ["0.001", "finished"],
        ["1e+30", "failed"],
    ]
    assert (
        launch(tmp_path, *arguments, "train.micro_tokens=60", check=False).stdout.count(
            "is finished, and is left as it is"
        )
        == 2
    )


@pytest.mark.slow
def test_parallel_submitit_jobs_share_the_caches(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    launch(tmp_path, "-m", "hydra/launcher=submitit_local", *QUICK, "mode.beta=0.1,0.2")
    (root,) = (tmp_path / "outputs").iterdir()
    assert sorted(job.summary["reference"]["scored"] for job in jobs(root)) == [0, 36]


@pytest.mark.slow
def test_optuna_is_given_the_chosen_metric(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    sweeper = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=1")
    launch(tmp_path, "-m", *sweeper, *QUICK, "run_dir=sweep", "metric=train/grad_norm", "mode.beta=interval(0.05,0.5)")
    best = yaml.safe_load((tmp_path / "sweep" / "optimization_results.yaml").read_text())["best_value"]
    assert best == min(job.curve("train/grad_norm")[-1] for job in jobs(tmp_path / "sweep"))


@pytest.mark.parametrize(
    ("given", "name", "pick"),
    [
        (["mode.beta=choice(0.1,0.5)"], "rewards/accuracies", max),
        pytest.param(["mode.beta=choice(0.1,0.5)", "metric=eval/rewards/margins"], "rewards/margins", max, marks=SLOW),
        pytest.param(["train.lr=choice(1e-4,1e-3)"], "loss", min, marks=SLOW),
        pytest.param(["train.lr=choice(1e-4,1e-3)", "hydra.sweeper.direction=maximize"], "loss", max, marks=SLOW),
    ],
)
@pytest.mark.slow
def test_optuna_goes_the_way_of_a_metric_that_compares_its_jobs(given, name, pick, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    sweeper = ("hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1")
    done = launch(tmp_path, *sweeper, "-m", *QUICK, "run_dir=sweep", *given)
    found = jobs(tmp_path / "sweep")
    values = [job.summary["eval"][name] for job in found]
    assert len(found) == 2 and f"will {pick.__name__}imize eval/{name}." in done.stdout
    assert yaml.safe_load((tmp_path / "sweep" / "optimization_results.yaml").read_text())["best_value"] == pick(values)
    assert not any((job.folder / "final").exists() for job in found)


def swept(key, *losses_and_accuracies, more=(), stderr=0.01):
    """Finished jobs that differ in one key."""
    runs = []
    for at, (loss, accuracy) in enumerate(losses_and_accuracies, 1):
        line = {"step": 1, "eval/loss": loss, "eval/rewards/accuracies": accuracy}
        line |= {f"{name}_stderr": stderr for name in line if name != "step" and stderr}
        runs.append(StoredRun(Path(f"job-{at}"), configure(f"{key}={at}", *more), Summary(status="finished"), [line]))
    return runs


def marks(runs):
    return [row[-1] == "best" for row in sweep_table("", runs).rows]


@pytest.mark.parametrize(
    ("key", "more", "winner"),
    [("train.lr", [], 0), ("mode.beta", [], 1), ("mode.sft_weight", [], 1), ("train.lr", ["metric=eval/loss"], 0)],
)
def test_the_best_job_is_marked_by_a_metric_that_the_swept_key_does_not_scale(key, more, winner):
    runs = swept(key, (0.2, 0.6), (0.5, 0.9), (0.7, 0.7), more=more)
    assert marks(runs) == [at == winner for at in range(3)]
    assert f"job-{winner + 1}" in sweep_table("", runs).note


@pytest.mark.parametrize(("stderr", "is_clear"), [(0.036, True), (0.037, False), (None, False)])
def test_the_best_is_marked_only_if_it_leads_by_more_than_chance(stderr, is_clear):
    """A gap of 0.1 is 1.96 standard errors of the difference where each run's is 0.0361."""
    runs = swept("train.lr", (0.2, 0.5), (0.3, 0.5), (0.9, 0.5), stderr=stderr)
    assert marks(runs) == [is_clear, False, False]
    assert ("not clearly the best" in sweep_table("", runs).note) != is_clear


@pytest.mark.parametrize("key", ["mode.beta", "mode.sft_weight"])
def test_a_loss_names_no_best_among_runs_that_define_it_differently(key):
    table = sweep_table("", swept(key, (0.2, 0.5), (0.9, 0.5), more=["metric=eval/loss"]))
    assert "" not in table.header and f"{key} changes what it measures" in table.note


def test_a_job_counts_by_the_weights_that_it_kept_and_only_if_it_finished():
    runs = swept("mode.beta", (0.2, 0.6), (0.5, 0.7), (0.7, 0.9))
    runs[0].summary.best = Best(0, "eval/loss", 0.1, {"rewards/accuracies": 0.8, "rewards/accuracies_stderr": 0.01})
    runs[2].summary.status = "failed"
    assert marks(runs) == [True, False, False] and result_metric(runs[0], None, ["mode.beta"]) == 0.8
    for run in runs:
        run.config.metric_best = "lowest"
    assert marks(runs) == [False, True, False]


def test_an_unknown_metric_lists_the_known_ones(run):
    with pytest.raises(UserError, match=r"no metric=eval/los\. Choose from: .*train/loss"):
        result_metric(StoredRun.read(run().folder), "eval/los")


def test_folder_names_are_safe_and_distinct(tmp_path):
    assert new_folder("dpo") != new_folder("dpo")
    given = [[f"data.path={path}"] for path in ("../a/b", "../a_b", "x" * 500, "x" * 501)]
    folders = {job_path(tmp_path, overrides, overrides) for overrides in given}
    assert len(folders) == 4
    assert all(folder.parent == tmp_path and len(folder.name) < 130 for folder in folders)


def test_a_job_is_named_by_its_swept_keys_and_found_again_by_all(tmp_path):
    folder = job_path(tmp_path, ["train.lr=1", "mode.beta=0.1", "data=hh"], ["train.lr=1", "mode.beta=0.1"])
    assert folder.name == "mode.beta=0.1,train.lr=1"
    assert job_path(tmp_path, ["data=hh", "mode.beta=0.1", "train.lr=1"], ["mode.beta=0.1"]) == folder
    other = job_path(tmp_path, ["train.lr=1", "mode.beta=0.1", "data=shp"], ["train.lr=1", "mode.beta=0.1"])
    assert other != folder and other.name.startswith(folder.name)


def test_a_job_that_an_earlier_release_named_by_all_its_overrides_is_found(tmp_path):
    (stored := tmp_path / "data=hh,mode.beta=0.1").mkdir()
    assert job_path(tmp_path, ["mode.beta=0.1", "data=hh"], ["mode.beta=0.1"]) == stored
