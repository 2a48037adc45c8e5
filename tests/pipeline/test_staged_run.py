"""A run of several stages: its results, its restarts, its root and its sweeps."""

import json
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import train
from data.errors import UserError
from pipeline import job, sweeps
from pipeline.process.launch import Interrupted
from pipeline.reporting.comparison import sweep_table
from pipeline.runs.folders import lock_folder
from pipeline.runs.stored import StoredRun, read_config, read_finished_run, read_sweep, stage_folders
from tests.harness.configs import compose_afresh
from tests.staged import perform_quickly
from tests.support import Result, launch, pair_rows, snapshot, write_rows
from trainers.training.sequence_trainer import SequenceTrainer

SMALL = ("model=tiny", "data=local", "data.path=pairs.jsonl", "data.eval_fraction=0", "cache_dir=cache")
SMALL += ("train.batch_size=4", "train.max_steps=2", "train.show_replies=0", "train.final_state=false")
TWO = ("stages=[sft,dpo]", "stage.sft.train.lr=1e-2", "mode.beta=0.2")
SAMPLING = ("mode.samples=2", "sampling.max_new_tokens=4")


@pytest.fixture
def here(tmp_path, pairs, monkeypatch):
    """Performs a small job in the test's folder. A placeholder is written instead of each report."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job, "try_write_report", lambda folder: (folder / "report.html").write_text("placeholder"))
    return lambda *arguments: perform_quickly(*SMALL, *arguments)


def assert_same(one, other):
    one, other = Result(Path(one)), Result(Path(other))
    assert one.lines() == other.lines()
    torch.testing.assert_close(one.weights(), other.weights(), rtol=0, atol=0)


def stop_in_dpo(monkeypatch, start):
    """Start a job, and interrupt it in the first step of its second stage."""
    step, calls = SequenceTrainer.queue, []

    def stopping(self, batch, lr):
        calls.append(None)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGTERM)
        return step(self, batch, lr)

    with monkeypatch.context() as patch, pytest.raises(Interrupted) as stopped:
        patch.setattr(SequenceTrainer, "queue", stopping)
        start()
    return stopped.value


@pytest.mark.slow
def test_stages_equal_their_commands_through_a_stop_a_move_and_another_spelling(here, monkeypatch, capsys):
    here("mode=sft", "train.lr=1e-2", "run_dir=a")
    by_hand = here("mode=dpo", "mode.beta=0.2", "model.path=a/model", "run_dir=b")
    stopped = stop_in_dpo(monkeypatch, lambda: here(*TWO))
    (root,) = Path("outputs").iterdir()
    said = " ".join([capsys.readouterr().out, *getattr(stopped, "__notes__", [])])
    assert f"run_dir={root}" in said and f"run_dir={root}/" not in said
    assert [Result(folder).summary["status"] for folder in stage_folders(root)] == ["finished", "interrupted"]

    root.rename("moved")
    first = snapshot(Path("moved/sft"))
    outcome = here(*TWO, "run_dir=moved")
    assert (outcome.folder, outcome.metric) == (Path("moved"), by_hand.metric)
    assert snapshot(Path("moved/sft")) == first
    assert_same("moved/sft", "a")
    assert_same("moved/dpo", "b")
    assert read_config(Path("moved/dpo/config.yaml")).model.path == "moved/sft/model"
    assert json.loads(Path("moved/stages.json").read_text()) == {"format_version": 1, "stages": ["sft", "dpo"]}
    assert list(Path("moved").rglob("report.html")) == [Path("moved/report.html")]

    whole = snapshot(Path("moved"))
    assert here(*TWO, f"run_dir={Path.cwd()}/a/../moved").metric == by_hand.metric
    assert snapshot(Path("moved")) == whole

    capsys.readouterr()
    here(*TWO, "run_dir=moved", "task=export")
    assert "moved/dpo/model" in capsys.readouterr().out

    shutil.copytree("moved", "copy")
    assert here(*TWO, "run_dir=copy").metric == by_hand.metric
    assert read_config(Path("copy/dpo/config.yaml")).model.path == "copy/sft/model"


def test_a_root_takes_a_further_stage_and_no_other_change(here):
    here("stages=[sft]", "run_dir=run")
    here("stages=[sft,dpo]", "run_dir=run")
    before = snapshot(Path("run"))
    refused = {
        ("stages=[sft,dpo,kto]", "stage.dpo.train.lr=1"): r"other settings: train.lr was \S+, not 1.0\.",
        ("stages=[sft,kto]",): r"stages=\[sft,dpo\], not \[sft,kto\]",
        ("stages=[sft]",): "can only be added at the end",
        ("mode=dpo",): r"holds a run with stages=\[sft,dpo\]",
    }
    for arguments, said in refused.items():
        with pytest.raises(UserError, match=said):
            here(*arguments, "run_dir=run")
    with pytest.raises(UserError, match="of a run without stages"):
        here("stages=[sft,dpo]", "run_dir=run/sft")
    with ExitStack() as held, pytest.raises(UserError, match="Another run is using run"):
        lock_folder(Path("run"), held)
        here("stages=[sft,dpo]", "run_dir=run")
    assert snapshot(Path("run")) == before


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("stages=[sft,dpo] mode.loss=ipoo", "ipoo.*ipo"),
        ("stages=[sft,dpo] stage.dpo.data.path=texts.jsonl", "texts.jsonl"),
        ("stages=[sft,dpo] stage.dpo.train.batch_size=64 train.drop_last=true", "fewer than one batch"),
        ("stages=[sft,dpo] stage.dpo.train.keep_best=true", "held-out examples, and there are none"),
        ("stages=[sft,grpo] reward=function reward.function=nowhere.py:score", "nowhere.py"),
        pytest.param("stages=[sft,dpo] stage.dpo.benchmarks=[no.yaml]", "not a file", marks=pytest.mark.slow),
    ],
)
def test_a_later_stages_mistake_is_found_before_the_first_trains(arguments, said, here):
    write_rows(Path("texts.jsonl"), [{"text": row["prompt"]} for row in pair_rows(8)])
    with pytest.raises(UserError, match=said) as refused:
        here(*arguments.split())
    assert "in the stage sft" not in refused.value.__notes__[0]
    assert list(Path("outputs").iterdir()) == []


@pytest.mark.slow
def test_a_reward_stage_scores_the_online_stage_and_leaves_the_policy(here):
    here("stages=[sft,reward,grpo]", *SAMPLING, "train.lr=1e-2", "run_dir=run")
    served = ("reward=model", "reward.path=run/reward/model", "model.path=run/sft/model")
    here("mode=grpo", *served, *SAMPLING, "train.lr=1e-2", "run_dir=alone")
    assert_same("run/grpo", "alone")


@pytest.mark.slow
@pytest.mark.parametrize("extra", [(), ("model.quantization=nf4",)])
def test_the_second_stage_begins_where_the_adapters_of_the_first_ended(extra, here):
    if extra:
        pytest.importorskip("bitsandbytes")
    chat = ("data.eval_path=pairs.jsonl", "data.max_eval_examples=4", "data.chat=true", "data.template=chatml")
    here(*TWO, "model.lora.rank=4", *extra, *chat, "run_dir=run")
    sft, dpo = (Result(Path("run", name)).summary for name in ("sft", "dpo"))
    assert sft["eval"]["logps/chosen"] > sft["eval_before"]["logps/chosen"] + 1
    assert dpo["eval_before"]["logps/chosen"] == pytest.approx(sft["eval"]["logps/chosen"], rel=1e-5)
    assert dpo["eval_before"]["rewards/chosen"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("extra", [(), ("model.lora.rank=4", "model.quantization=nf4")])
def test_a_stage_starts_from_the_best_step_of_the_one_before(extra, here):
    if extra:
        pytest.importorskip("bitsandbytes")
    held_out = ("data.eval_path=pairs.jsonl", "data.max_eval_examples=4")
    too_fast = ("train.keep_best=true", "train.eval_every=1", "train.max_steps=6", "train.lr=0.2")
    here(
        "stages=[sft,dpo]",
        *extra,
        *held_out,
        *(f"stage.sft.{item}" for item in too_fast),
        "metric=eval/loss",
        "stage.sft.metric_best=highest",
        "run_dir=run",
    )
    sft, dpo = (Result(Path("run", name)).summary for name in ("sft", "dpo"))
    assert sft["best"]["step"] < sft["steps"]
    assert dpo["eval_before"]["logps/chosen"] == pytest.approx(sft["best"]["eval"]["logps/chosen"], rel=1e-5)


@pytest.mark.slow
def test_a_plan_and_an_inspection_cover_each_stage(here):
    here("stages=[sft,reward,grpo]", *SAMPLING, "task=plan", "plan.gpu_gb=24", "run_dir=run")
    assert [Result(folder).summary["plan"]["fits"] for folder in stage_folders(Path("run"))] == [True] * 3
    here("stages=[reward,iterative]", *SAMPLING, "task=inspect", "run_dir=run2")
    assert [path.parent.name for path in sorted(Path("run2").glob("*/examples.jsonl"))] == ["iterative", "reward"]
    here("stages=[dpo]", "run_dir=run")
    assert stage_folders(Path("run")) == [Path("run/dpo")]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "not a list of stages"),
        ('{"format_version": 1, "stages": ["../a"]}', "not a list of stages"),
        ('{"format_version": 2}', "format 2. Upgrade"),
    ],
)
def test_a_damaged_list_of_stages_is_refused(text, said, tmp_path):
    (tmp_path / "stages.json").write_text(text)
    with pytest.raises(UserError, match=said):
        stage_folders(tmp_path)


@pytest.mark.slow
def test_a_sweep_shows_each_jobs_last_stage_and_what_tells_the_jobs_apart(here, monkeypatch):
    for name, rate in (("a", 1e-2), ("b", 1e-3)):
        monkeypatch.setattr(sweeps, "job_folder", lambda config, name=name: Path("sweep", name))
        here(*TWO, f"stage.sft.train.lr={rate}")
    table = sweep_table("Jobs", read_sweep(Path("sweep")))
    assert [row[:3] for row in (table.header, *table.rows)] == [
        ["stage.sft.train.lr", "status", "train/loss"],
        ["0.01", "finished", Result(Path("sweep/a/dpo")).curve()[-1]],
        ["0.001", "finished", Result(Path("sweep/b/dpo")).curve()[-1]],
    ]
    shutil.rmtree("sweep/b/dpo")
    assert [run.summary.status for run in read_sweep(Path("sweep"))] == ["finished", "interrupted"]
    with pytest.raises(UserError, match="dpo of sweep/b has not started"):
        read_finished_run("sweep/b")


@pytest.mark.slow
def test_a_stage_may_name_what_an_earlier_one_is_yet_to_write(here):
    here("stages=[sft,dpo,dpo2]", "train.lr=1e-2", "stage.dpo2.model.reference=run/sft/model", "run_dir=run")
    first, second = (Result(Path("run", name)).summary["inputs"] for name in ("dpo", "dpo2"))
    assert first["model.path"] == second["model.reference"] != second["model.path"]


@pytest.mark.slow
def test_a_recipe_file_is_swept_as_one_job_for_each_value(tmp_path, pairs):
    settings = [item.replace("=", ": ") for item in (*SMALL, *TWO)]
    (tmp_path / "mine.yaml").write_text("\n".join(settings))
    done = launch(tmp_path, "-m", "mine.yaml", "run_dir=sweep", "stage.sft.train.lr=0.01,0.001")
    roots = sorted(path.parent for path in (tmp_path / "sweep").glob("*/stages.json"))
    assert [root.name.split(",")[0] for root in roots] == ["stage.sft.train.lr=0.001", "stage.sft.train.lr=0.01"]
    table = [line.split()[:3] for line in done.stdout.rpartition("Jobs in")[2].splitlines()[1:4]]
    losses = [f"{Result(root / 'dpo').curve()[-1]:.4f}" for root in roots]
    assert table == [
        ["stage.sft.train.lr", "status", "train/loss"],
        ["0.001", "finished", losses[0]],
        ["0.01", "finished", losses[1]],
    ]
    assert "stage.sft.train.lr=0.01" in (tmp_path / "sweep" / "report.html").read_text()


@pytest.mark.slow
def test_main_takes_a_composed_config_with_stages(here):
    metric = train.main(compose_afresh([*SMALL, "stages=[sft,dpo]", "run_dir=run"]))
    assert metric == Result(Path("run/dpo")).curve()[-1]
    assert [StoredRun.read(folder).config.mode.name for folder in stage_folders(Path("run"))] == ["sft", "dpo"]


@pytest.mark.slow
def test_the_dpo_papers_stages_run_when_shrunk(tmp_path, pairs):
    data = [f"data.sources.hh.{item}" for item in (f"path={pairs}", "layout=null", "eval_split=null")]
    small = ("model=tiny", "train.batch_size=2", "train.max_steps=1", "train.show_replies=0", f"cache_dir={tmp_path}")
    root = perform_quickly("experiment=dpo_paper_stages", *data, *small, f"run_dir={tmp_path / 'run'}").folder
    assert [Result(folder).summary["status"] for folder in stage_folders(root)] == ["finished", "finished"]


@pytest.mark.slow
def test_two_ranks_run_the_stages_as_they_run_the_commands(tmp_path, pairs):
    launch(tmp_path, *SMALL, *TWO, ranks=2)
    (root,) = (tmp_path / "outputs").iterdir()
    launch(tmp_path, *SMALL, "mode=sft", "train.lr=1e-2", "run_dir=a", ranks=2)
    launch(tmp_path, *SMALL, "mode.beta=0.2", "model.path=a/model", "run_dir=b", ranks=2)
    assert_same(root / "dpo", tmp_path / "b")
    shutil.copytree(root, tmp_path / "copy")
    again = launch(tmp_path, *SMALL, *TWO, "stages=[sft,dpo,kto]", "run_dir=copy", ranks=2)
    assert again.stdout.count("is finished, and is left as it is") == 2
    assert Result(tmp_path / "copy" / "kto").summary["world_size"] == 2


@pytest.mark.slow
def test_an_earlier_stages_model_can_be_the_teacher(here):
    here("stages=[sft,distill]", "stage.distill.teacher.path=run/sft/model", "sampling.max_new_tokens=4", "run_dir=run")
    assert Result(Path("run/distill")).summary["places"]["teacher.path"]["path"] == str(Path("run/sft/model").resolve())
