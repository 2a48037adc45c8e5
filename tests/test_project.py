"""The project as it ships: its configs, its imports and its wheel."""

import os
import re
import subprocess
import sys
import sysconfig
from dataclasses import is_dataclass

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from conf import schema
from docs import make_config
from pipeline.config.command import Command
from pipeline.config.stage_configs import stages_of
from pipeline.runs.stored import read_lines
from tests.harness.configs import compose_quickly
from tests.support import PIP, ROOT, Result, build_wheel, configure, environment, pair_rows, run_in_process, write_rows

PRESETS = sorted(f"{path.parent.name}={path.stem}" for path in (ROOT / "conf").glob("*/*.yaml"))
NEEDS = {
    "mode=distill": ["teacher.path=a/b"],
    "data=local": ["data.path=rows.jsonl"],
    "reward=model": ["reward.path=a/b"],
    "reward=function": ["reward.function=a:b"],
    "reward=judge": ["reward.url=http://127.0.0.1:1/v1", "reward.model=a", "reward.rubric=b"],
}


@pytest.mark.parametrize("preset", PRESETS)
def test_every_shipped_preset_composes_and_takes_effect(preset):
    group, name = preset.split("=")
    config = last_config(preset, *NEEDS.get(preset, []), *(["mode=iterative"] if group == "reward" else []))
    named = {"data": config.data.sources, "reward": config.reward.terms, "mode": [config.mode.name]}
    assert list(named[group]) == [name] if group in named else config != configure() or name == "smollm2"


def last_config(*overrides):
    """Of the last stage, if there are stages."""
    raw = compose_quickly(overrides)
    return stages_of(raw, Command.of(overrides))[-1].config if raw.stages else configure(*overrides)


@pytest.mark.parametrize("recipe", [preset for preset in PRESETS if preset.startswith("experiment=")])
def test_a_recipes_model_gives_way_to_one_that_is_asked_for(recipe):
    is_usual = recipe in ("experiment=sums", "experiment=calculator")
    assert (last_config(recipe).model.path == configure().model.path) == is_usual
    assert last_config(recipe, "model=tiny").model.path == "tiny"


def test_the_calculators_data_have_right_answers_and_hold_out_other_numbers():
    def numbers(name, split):
        for row in read_lines(ROOT / "data" / name / f"{split}.jsonl"):
            turns = row.get("prompt") or row["messages"]
            low, high = sorted(map(int, re.findall(r"\d+", turns[0]["content"])))
            assert int(row.get("answer") or turns[2]["content"]) in (high + low, high - low, high * low, high / low)
            yield low, high

    trained = {*numbers("large_sums", "train"), *numbers("calculator_traces", "train")}
    assert trained.isdisjoint(numbers("large_sums", "test"))


def test_the_bundled_word_problems_have_right_answers_and_hold_out_other_sums():
    def sums(split):
        for row in read_lines(ROOT / "data" / "sums" / f"{split}.jsonl"):
            low, high = sorted(map(int, re.findall(r"\d+", row["prompt"][0]["content"])))
            assert int(row["answer"]) in (high + low, high - low, high * low)
            yield low, high, row["answer"]

    assert set(sums("train")).isdisjoint(set(sums("test")))


@pytest.mark.parametrize("recipe", ["dpo_paper_sft", "dpo_paper", "kto_paper", "iterative_ultrafeedback"])
def test_a_published_recipe_runs_when_shrunk(recipe, tmp_path):
    (source,) = configure(f"experiment={recipe}").data.sources
    rows = write_rows(tmp_path / "rows.jsonl", pair_rows(4))
    data = [f"++data.sources.{source}.{item}" for item in (f"path={rows}", f"eval_path={rows}")]
    data += [f"++data.sources.{source}.{item}" for item in ("layout=null", "split=train", "eval_split=null")]
    small = ["model.path=tiny", "train.batch_size=2", "train.max_steps=1", "sampling.max_new_tokens=3"]
    if "iterative" in recipe:
        small += ["mode.rounds=1", "mode.prompts=4", "reward=function", "reward.path=null"]
        small += ["reward.function=tests.rewards:noisy"]
    result = run_in_process(tmp_path / "run", f"experiment={recipe}", *data, *small, f"cache_dir={tmp_path}")
    assert (result.summary["status"], result.summary["steps"]) == ("finished", 1)


def test_the_config_reference_is_the_schemas_and_every_key_has_a_comment():
    assert make_config.PAGE.read_text() == make_config.render(), "run: python -m docs.make_config"
    sections = {kind for kind in vars(schema).values() if is_dataclass(kind) and kind.__module__ == schema.__name__}
    assert sections == set(make_config._SECTIONS.values())


@pytest.mark.parametrize("name", ["one_node", "many_nodes"])
def test_accelerate_reads_the_launch_configs(name):
    config = load_config_from_file(str(ROOT / "launch" / f"{name}.yaml"))
    assert (config.distributed_type.value, config.mixed_precision) == ("MULTI_GPU", "no")


def test_the_slurm_script_gives_each_node_its_cores_its_rank_and_the_overrides(tmp_path):
    stand_ins = {
        "scontrol": "echo node-a; echo node-b",
        "srun": 'while [ "$1" != bash ]; do echo "$1"; shift; done; SLURM_NODEID=1 exec "$@"',
        "accelerate": 'echo "$@"',
        "preftune": "",
    }
    (tools := tmp_path / ".venv" / "bin").mkdir(parents=True)
    for name, script in stand_ins.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    job = {"CPUS_PER_TASK": "24", "JOB_NODELIST": "node-[a-b]", "NNODES": "2", "GPUS_ON_NODE": "4", "JOB_ID": "7"}
    env = {"PATH": f"{tools}:{os.environ['PATH']}"} | {f"SLURM_{name}": value for name, value in job.items()}
    command = ["bash", ROOT / "launch" / "slurm.sbatch", "mode=kto"]
    *options, launched = subprocess.check_output(command, cwd=tmp_path, env=env, text=True).splitlines()
    assert "--cpus-per-task=24" in options
    assert "--num_processes 8 --machine_rank 1 --main_process_ip node-a" in launched
    assert launched.endswith(f"{tools}/preftune run_dir=outputs/slurm-7 mode=kto")


@pytest.mark.slow
def test_the_installed_wheel_trains_in_a_folder_with_its_own_data_and_conf(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    scripts, wheel = tmp_path / "env" / "bin", build_wheel(tmp_path)
    subprocess.run([*PIP, "--python", scripts / "python", "install", "--no-deps", "--no-index", wheel], check=True)
    for name in ("data", "conf"):
        (tmp_path / "work" / name).mkdir(parents=True)
        (tmp_path / "work" / name / "__init__.py").write_text("raise RuntimeError('the wrong package')")
    (tmp_path / "work" / "conf" / "config.yaml").write_text("not: ours")
    write_rows(tmp_path / "work" / "data" / "mine.jsonl", pair_rows(8))
    # The dependencies are borrowed from this environment. Its link to the checkout is not followed that way.
    env = environment(PYTHONPATH=sysconfig.get_path("purelib"), XDG_CACHE_HOME=str(tmp_path))
    arguments = ["model=tiny", "+data.sources.mine.path=data/mine.jsonl", "run_dir=run", "train.max_steps=2"]
    subprocess.run([scripts / "preftune", *arguments], cwd=tmp_path / "work", env=env, check=True)
    summary = Result(tmp_path / "work" / "run").summary
    assert (summary["status"], list(summary["data"]["train"]["sources"])) == ("finished", ["demo", "mine"])
