"""`mode=grpo` in the other tasks: the plan, inspection, export, the card and a sweep's table."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pipeline.reporting.comparison import sweep_table
from pipeline.reporting.results import result_metric
from pipeline.runs.stored import StoredRun
from pipeline.runs.summary import Summary
from pipeline.tasks.export import export
from tests.support import REWARDS, configure
from tests.trainers.memory.shapes import WEIGHTS_8B, write_config
from trainers.distributed.ranks import join_ranks
from trainers.memory.lengths import Lengths

GRPO = ("mode=grpo", "reward=function", f"reward.function={REWARDS}:letters")
SHORT = (*GRPO, "mode.samples=2", "sampling.max_new_tokens=4")
FP32_GB = 4 * WEIGHTS_8B / 1e9


@pytest.fixture
def plan(run, tmp_path):
    """Plans for Llama 3 8B, of which there is only the config."""
    usual = ("task=plan", *GRPO, write_config(tmp_path / "8b"), "train.precision=auto", "plan.gpu_gb=400")
    return lambda *more: run(*usual, *more).summary["plan"]


def test_the_optimizer_stays_while_it_samples_and_a_kl_term_keeps_the_reference(plan):
    plain, with_kl = plan()["phases"], plan("mode.beta=0.1")["phases"]
    # Eight prompts of 960 tokens with eight replies of 64, each token with 32 x 2,048 numbers of two bytes.
    assert plain["sampling"] > 3 * FP32_GB + 8 * (960 + 8 * 64) * 32 * 2048 * 2 / 1e9
    assert plain["scoring"] > 4 * FP32_GB  # an evaluation loads the reference, with or without a KL term
    added = {name: with_kl[name] - plain[name] for name in ("steps", "sampling", "scoring")}
    assert added == pytest.approx({"steps": FP32_GB, "sampling": FP32_GB, "scoring": 0}, abs=0.01)


def test_adapters_need_no_second_model_and_a_server_takes_the_samplings_memory(plan):
    found = plan("mode.beta=0.1", "model.lora.rank=8", "sampling.engine=vllm", "sampling.url=http://127.0.0.1:1")
    assert "reference" not in found["parts"] and "sampling" not in found["phases"]


@pytest.mark.parametrize(
    ("prompt", "budget", "packed", "tokens"),
    [(100, 10_000, True, 500), (100, 330, True, 300), (100, 1, True, 200), (20, 1, True, 70), (100, 330, False, 300)],
)
def test_a_group_is_divided_down_to_the_budget_or_to_twice_its_prompt(prompt, budget, packed, tokens):
    lengths = Lengths.of_groups(np.array([prompt]), completion=50, count=8)
    assert lengths.divided(budget, packed).tokens(packed).tolist() == [tokens]


def test_an_evaluation_that_draws_more_than_a_step_sets_the_samplings_memory(run):
    usual = ("task=plan", *GRPO, "train.batch_size=1", "mode.samples=2", "data.eval_fraction=0.5")
    few, many = (run(*usual, f"sampling.eval_samples={count}").summary["plan"]["phases"] for count in (1, 32))
    assert many["sampling"] > few["sampling"] and many["steps"] == few["steps"]


def test_the_plan_the_card_and_an_export_agree_with_the_run(run):
    usual = (*SHORT, "train.batch_size=5", "mode.updates=2", "mode.beta=0.1", "train.save_every=8")
    planned, trained = run("task=plan", *usual).summary["plan"], run(*usual)
    assert planned["steps"] == trained.summary["steps"] == 4 * 2
    assert planned["phases"]["steps"] == pytest.approx(trained.summary["memory"]["peak_gb"], abs=0.002)
    export(configure("task=export", f"checkpoint={trained.folder}/checkpoints/step-8"), join_ranks())
    exported = trained.folder / "exports" / "step-8" / "model"
    torch.testing.assert_close(load_file(exported / "model.safetensors"), trained.weights(), rtol=0, atol=0)
    for folder in (exported, trained.folder / "model"):
        card = (folder / "README.md").read_text()
        assert "after group relative policy optimization" in card and "mode.rounds" not in card
        assert "| mode.updates | 2 |" in card and "| sampling.max_new_tokens | 4 |" in card


def test_inspection_shows_the_prompts_that_will_be_sampled_from(run):
    lines = run("task=inspect", *SHORT).lines("examples.jsonl")
    samples = run(*SHORT, "train.batch_size=16").lines("samples.jsonl")
    assert sorted(line["prompt_ids"] for line in lines) == sorted(line["prompt_ids"] for line in samples[::2])


def test_jobs_are_compared_by_their_reward_and_never_by_their_loss(tmp_path):
    in_training = {"step": 1, "train/loss": 0.01, "train/reward": 0.4}
    held_out = in_training | {"eval/reward": 0.5, "eval/kl": 2.0}
    jobs = [StoredRun(tmp_path, configure(*GRPO), Summary(), [line]) for line in (in_training, held_out)]
    assert [result_metric(job, None) for job in jobs] == [0.4, 0.5]
    assert sweep_table("", jobs).header == ["status", "eval/reward", "train/reward", "eval/kl"]
