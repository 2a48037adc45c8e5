"""Real processes on gloo and loopback, against one process."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from tests.support import (
    FORKS,
    REWARDS,
    Result,
    command,
    environment,
    free_port,
    launch,
    pair_rows,
    plainly,
    run_in_process,
    write_rows,
)
from tests.tiny import saved, tiny_model
from tests.trainers.architectures import build
from tests.trainers.models.test_quantization import published

# Each launch serves many tests, so they stay on one worker.
pytestmark = pytest.mark.xdist_group("ranks")

MODES = ["sft", "dpo", "kto", "reward"]
PARALLEL = ["ddp", "fsdp"]
ITERATIVE = ["mode=iterative", "mode.rounds=2", "mode.prompts=5", "sampling.max_new_tokens=6"]
ITERATIVE += ["reward=function", f"reward.function={REWARDS}:letters"]
FAILING = [*ITERATIVE[:-1], ITERATIVE[-1].replace(":letters", ":fails_on_rank_one")]


class Bench:
    def __init__(self, folder):
        self.folder = folder
        rows = pair_rows(20)
        rows[0]["prompt"] *= 60  # outweighs a whole batch, so one rank has one micro-batch and another many
        train, held_out = (
            write_rows(folder / "train.jsonl", rows[:15]),
            write_rows(folder / "eval.jsonl", rows[15:]),
        )
        saved(build("gpt2"), folder / "tied")
        saved(mixture := build("qwen3_5_moe"), folder / "hybrid")
        mixture.save_pretrained(folder / "hybrid", save_original_format=False)  # with its experts stacked
        hybrid = [
            f"model.path={folder / 'hybrid'}",
            "data.max_length=100",
            "mode.router_weight=0.5",
            "train.max_steps=2",
        ]
        # From a folder, as only there do sharded ranks start from an empty model.
        saved(tiny_model(), folder / "llama")
        published(folder / "llama", folder / "4-bit", load_in_4bit=True)
        self.usual = [
            f"model.path={folder / 'llama'}",
            "data=local",
            f"data.path={train}",
            f"data.eval_path={held_out}",
        ]
        self.usual += [
            "train.lr=1e-3",
            "train.batch_size=5",
            "train.micro_tokens=120",
            "train.precision=fp32",
        ]
        self.usual += ["train.show_replies=0"]
        self.jobs = {mode: [f"mode={mode}"] for mode in MODES} | {
            "few": ["mode=kto", "train.batch_size=2", "train.max_steps=4"],
            "lora": ["model.lora.rank=2", "train.gradient_checkpointing=true"],
            "qlora": ["model.lora.rank=2", "model.quantization=nf4"],
            "published": [f"model.path={folder / '4-bit'}", "model.lora.rank=2", "train.max_steps=2"],
            "lora_bf16": ["model.lora.rank=2", "train.precision=bf16", "mode=sft"],
            "tied": [
                f"model.path={folder / 'tied'}",
                "data.chat=true",
                "data.template=chatml",
                "train.layout=padded",
            ],
            "bf16": [
                f"model.path={folder / 'tied'}",
                "train.precision=bf16",
                "mode=sft",
                "train.gradient_checkpointing=true",
            ],
            "hybrid": hybrid,
            "hybrid_lora": [*hybrid, "model.lora.rank=2", "train.gradient_checkpointing=true"],
            "iterative": ITERATIVE,
            "saved": ["train.save_every=2", "train.epochs=2", "train.keep_checkpoints=9"],
        }

    def overrides(self, name, ranks, parallel):
        cache = self.folder / f"cache-{ranks}-{parallel}"
        return [*self.usual, *self.jobs[name], f"parallel={parallel}", f"cache_dir={cache}"]

    def result(self, name, ranks=1, parallel="ddp"):
        folder = self.folder / f"{name}-{ranks}-{parallel}"
        if ranks == 1 and not folder.exists():
            run_in_process(folder, *self.overrides(name, ranks, parallel))
        return Result(folder)

    def launch(self, names, ranks):
        jobs = {
            str(self.result(name, ranks, parallel).folder): self.overrides(name, ranks, parallel)
            for name in names
            for parallel in PARALLEL
            if (name, parallel) != ("qlora", "fsdp")
        }
        (file := self.folder / f"jobs-{ranks}.json").write_text(json.dumps(jobs))
        launch(self.folder, str(file), ranks=ranks, script=Path(__file__).parent / "jobs.py")
        return self


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("ranks"))


@pytest.fixture(scope="module")
def two(bench):
    return bench.launch(bench.jobs, 2)


@pytest.fixture(scope="module")
def three(bench):
    return bench.launch([*MODES, "few"], 3)


def assert_same_run(result, expected, ranks):
    assert (result.summary["status"], result.summary["world_size"]) == ("finished", ranks)
    assert len(expected.curve()) >= 2
    for name in ("train/loss", "train/grad_norm", "eval/loss"):
        assert result.curve(name) == pytest.approx(expected.curve(name), rel=1e-4)


@pytest.mark.parametrize("parallel", PARALLEL)
@pytest.mark.parametrize("name", [*MODES, "few", "lora", "tied", "hybrid", "hybrid_lora"])
def test_two_ranks_follow_one(two, name, parallel):
    assert_same_run(two.result(name, 2, parallel), two.result(name), 2)


@pytest.mark.parametrize("parallel", PARALLEL)
def test_a_published_4_bit_base_has_one_fingerprint_however_it_is_held(two, parallel):
    result, expected = two.result("published", 2, parallel), two.result("published")
    assert_same_run(result, expected, 2)
    assert result.summary["inputs"]["model.path"] == expected.summary["inputs"]["model.path"]


def test_two_quantized_replicas_follow_one(two):
    assert_same_run(two.result("qlora", 2), two.result("qlora"), 2)


@pytest.mark.parametrize("parallel", PARALLEL)
@pytest.mark.parametrize("name", [*MODES, "few"])
@pytest.mark.slow
def test_three_ranks_follow_one_even_with_one_class_or_no_example_on_a_rank(three, name, parallel):
    assert_same_run(three.result(name, 3, parallel), three.result(name), 3)


@pytest.mark.parametrize("name", ["dpo", "lora", "tied"])
def test_a_sharded_save_gives_the_same_logits_through_plain_from_pretrained(two, name):
    ids = torch.arange(10, 40)[None]
    sharded, single = (
        AutoModelForCausalLM.from_pretrained(result.folder / "model")(ids).logits
        for result in (two.result(name, 2, "fsdp"), two.result(name))
    )
    torch.testing.assert_close(sharded, single, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("parallel", PARALLEL)
@pytest.mark.parametrize("name", ["bf16", "lora_bf16"])
def test_two_ranks_follow_one_in_bf16_to_its_rounding(two, name, parallel):
    result, expected = two.result(name, 2, parallel), two.result(name)
    assert result.summary["layout"] == "packed"
    assert result.curve()[0] == pytest.approx(expected.curve()[0], rel=1e-4)
    assert result.curve("train/grad_norm") == pytest.approx(expected.curve("train/grad_norm"), rel=2**-7)


@pytest.mark.parametrize("parallel", PARALLEL)
def test_an_iterative_run_finishes_on_two_ranks(two, parallel):
    result = two.result("iterative", 2, parallel)
    assert [entry["round"] for entry in result.summary["rounds"]] == [0, 1, 2]
    assert result.curve()[0] == pytest.approx(math.log(2), abs=1e-5)
    first = "rounds/1/samples.jsonl"
    assert result.lines(first) == two.result("iterative").lines(first)


def test_saved_on_two_sharded_ranks_and_continued_on_one_it_matches_to_rounding(two):
    whole = two.result("saved", 2, "fsdp")
    folder = Path(
        shutil.copytree(whole.folder, two.folder / "continued", ignore=shutil.ignore_patterns("model", "step-6"))
    )
    (folder / "summary.json").write_text(json.dumps(whole.summary | {"status": "running"}))
    continued = run_in_process(folder, *two.overrides("saved", 1, "ddp"))
    assert continued.lines()[:5] == whole.lines()[:5]  # steps 0 to 4 are not done again
    assert_same_run(continued, whole, 1)
    torch.testing.assert_close(continued.weights(), whole.weights(), rtol=1e-4, atol=2e-5)


def two_machines(folder, first, second, **env):
    """The exit code and the error output of each."""
    shared = ["--num_machines", "2", "--main_process_port", str(free_port()), "--machine_rank"]

    def start(number, arguments):
        return FORKS.start(command(*arguments, ranks=2, launcher=[*shared, number]), folder, environment(**env))

    with start("0", first) as one, start("1", second) as other:
        machines = [one.wait(300), other.wait(300)]
    return [machine.returncode for machine in machines], [machine.stderr for machine in machines]


@pytest.mark.slow
def test_a_failure_on_one_machine_ends_a_busy_rank_on_another(bench, tmp_path):
    arguments = [*bench.usual, *FAILING, f"cache_dir={tmp_path}"]
    codes, errors = two_machines(tmp_path, arguments, arguments, BUSY_SECONDS="3600")
    assert all(codes)
    assert all("the judge is away" in output for output in errors)


def test_machines_with_different_settings_are_refused(bench, tmp_path):
    codes, errors = two_machines(tmp_path, bench.usual, [*bench.usual, "train.lr=0.5"])
    assert all(codes)
    assert "train.lr was 0.001, not 0.5" in errors[0]


@pytest.mark.parametrize("parallel", ["fsdp", pytest.param("hsdp", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_two_launches_joined_as_two_machines_train_together_in_one_folder(bench, tmp_path, parallel):
    arguments = bench.overrides("dpo", "machines", parallel)
    codes, errors = two_machines(tmp_path, arguments, arguments)
    assert codes == [0, 0], errors
    (folder,) = (tmp_path / "outputs").iterdir()
    assert_same_run(Result(folder), bench.result("dpo"), 2)


@pytest.mark.slow
def test_a_sweep_on_two_ranks_leaves_three_folders_three_wandb_runs_and_scores_once(bench, tmp_path):
    # Forks share their hash seed and skip the interpreter's shutdown, so this launch is wholly real.
    usual = plainly(bench.usual)
    done = launch(tmp_path, "-m", *usual, "mode.beta=0.05,0.1,0.5", "wandb.mode=offline", ranks=2, fresh=True)
    (root,) = (tmp_path / "outputs").iterdir()
    jobs = [Result(path) for path in root.iterdir() if path.is_dir()]
    assert sorted(job.summary["reference"]["scored"] for job in jobs) == [0, 0, 40]
    runs = [run for job in jobs for run in (job.folder / "wandb").glob("offline-run-*")]
    assert len(runs) == len({job.summary["wandb_id"] for job in jobs}) == 3
    (middle,) = (job for job in jobs if "mode.beta=0.1" in job.folder.name)
    assert_same_run(middle, bench.result("dpo"), 2)
    assert done.stdout.count("Jobs in") == 1
    assert done.stdout.rpartition("Jobs in")[2].count("finished") == 3


def test_when_one_rank_fails_in_a_sweep_all_end_with_the_cause(bench, tmp_path):
    done = launch(tmp_path, "-m", *bench.usual, *FAILING, "mode.beta=0.1,0.2", "run_dir=sweep", ranks=2, check=False)
    assert done.returncode != 0
    assert "[rank 1] Error: The reward function raised RuntimeError" in done.stderr
    assert "the judge is away" in done.stderr
    (job,) = (path for path in (tmp_path / "sweep").iterdir() if path.is_dir())
    assert Result(job).summary["status"] != "finished"


@pytest.mark.parametrize("name", ["hybrid", "hybrid_lora"])
def test_a_sharded_save_keeps_the_sources_names(two, name):
    with safe_open(two.folder / "hybrid" / "model.safetensors", "pt") as source:
        assert two.result(name, 2, "fsdp").weights().keys() == set(source.keys())
