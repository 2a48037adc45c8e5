"""The keys at the top of the config, and those under `wandb`."""

import sys
from unittest.mock import MagicMock

from torch.distributed.checkpoint import FileSystemReader

from tests.pipeline.whole_job import whole_job
from tests.staged import perform_quickly
from tests.support import Result, launch


def test_a_job_writes_where_it_is_told_to_and_returns_the_last_value_of_its_metric(tmp_path):
    returned = whole_job(tmp_path, "mode=dpo", "run_dir=results", "cache_dir=kept", "metric=train/grad_norm")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept", "results"]
    assert {path.suffix for path in (tmp_path / "kept").rglob("*")} >= {".arrow", ".scores"}
    first, last = Result(tmp_path / "results").curve("train/grad_norm")
    assert returned == last != first


def test_each_stage_has_its_folder_and_its_own_settings(tmp_path):
    quick = ("model=tiny", "train.max_steps=1", "data.max_eval_examples=0", "train.show_replies=0")
    folders = (f"run_dir={tmp_path}/run", f"cache_dir={tmp_path}/cache")
    perform_quickly(*quick, *folders, "stages=[sft,dpo]", "train.lr=1e-3", "stage.dpo.train.lr=1e-4")
    rates = [Result(tmp_path / "run" / name).curve("train/learning_rate") for name in ("sft", "dpo")]
    assert rates == [[1e-3], [1e-4]]


def test_with_fsdp_each_of_two_ranks_holds_half_of_a_matrix(tmp_path):
    quick = ("model=tiny", "mode=sft", "train.max_steps=1", "train.save_every=1", "data.max_eval_examples=0")
    launch(tmp_path, *quick, "run_dir=run", "parallel=fsdp", ranks=2)
    stored = FileSystemReader(tmp_path / "run" / "checkpoints" / "step-1").read_metadata().state_dict_metadata
    parts = stored["model.model.layers.0.mlp.up_proj.weight"].chunks
    assert [tuple(part.sizes) for part in parts] == [(64, 64), (64, 64)]


def test_wandb_is_given_the_mode_the_project_and_its_owner(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    monkeypatch.delenv("WANDB_MODE")
    run("mode=sft", "wandb.mode=offline", "wandb.project=mine", "wandb.entity=us")
    (call,) = wandb.init.call_args_list
    assert [call.kwargs[name] for name in ("mode", "project", "entity")] == ["offline", "mine", "us"]
