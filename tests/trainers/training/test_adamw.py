"""The optimizers that take less memory, against PyTorch's AdamW."""

import json
import math
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from conf.schema import Train
from data.errors import UserError
from tests.pipeline.runs.test_restarts import ITERATIVE, assert_identical
from tests.support import REWARDS, Result, launch, pair_rows, run_in_process, write_rows
from tests.tiny import log_prob, saved, tiny_model
from tests.trainers.fast_paths import fresh_compiler
from trainers.runtime import rounding
from trainers.training.adamw import _compiled_step_is_right
from trainers.training.checkpoints import checkpoint_bytes
from trainers.training.optimizer import gradient_norm, make_optimizer, require_optimizer, update

LEAN = ["adamw_8bit", "adamw_bf16"]
TYPES = {  # of the weights, and of a matrix's moments
    "adamw": (torch.float32, torch.float32),
    "adamw_8bit": (torch.float32, torch.uint8),
    "adamw_bf16": (torch.bfloat16, torch.bfloat16),
}


def started(name, **settings):
    """A matrix that fills no whole number of blocks, a bias, and their optimizer. Their values suit bf16."""
    torch.manual_seed(0)
    layer = torch.nn.Linear(101, 99).bfloat16().to(TYPES[name][0])
    return layer, make_optimizer(layer, Train(optimizer=name, **settings))


def flat(weights):
    return torch.cat([weight.detach().flatten().float() for weight in weights])


def step(layer, optimizer, gradient_of, lr=1e-3, max_norm=0.0, loss=0.0):
    for weight in layer.parameters():
        weight.grad = gradient_of(weight).to(weight.dtype)
    update(optimizer, lr, torch.tensor(loss), gradient_norm(layer), max_norm)


def change(name, lr, scales, max_norm=0.0, **settings):
    """How the weights move under noisy gradients of these scales, whose rows differ in size."""
    layer, optimizer = started(name, **settings)
    start, generator = flat(layer.parameters()), torch.Generator().manual_seed(1)

    def gradient(weight):
        noise = torch.randn(weight.shape, generator=generator)
        return ((1 + noise) * torch.logspace(-2, 1, 99).view(-1, *[1] * (weight.ndim - 1)) * scale).bfloat16()

    for scale in scales:  # noqa: B007
        step(layer, optimizer, gradient, lr, max_norm)
    return flat(layer.parameters()) - start


@pytest.mark.parametrize("name", LEAN)
@pytest.mark.parametrize(
    "settings",
    [{}, {"weight_decay": 20.0}, {"max_norm": 0.5}, {"betas": [0.5, 0.7]}, {"eps": 1.0}],
    ids=lambda settings: next(iter(settings), "default"),
)
def test_the_weights_follow_adamws(name, settings, monkeypatch):
    monkeypatch.setitem(rounding.PIECE, "cpu", 2048)
    scales = [30, 1, 1, 1, 1] * 4
    expected = change("adamw", 1e-2, scales, **settings)
    assert (change(name, 1e-2, scales, **settings) - expected).norm() < 0.03 * expected.norm()
    assert not settings or (change("adamw", 1e-2, scales) - expected).norm() > 0.15 * expected.norm()


def test_bf16_weights_make_all_the_progress_of_steps_far_below_their_rounding():
    found, expected = (change(name, 5e-6, [1] * 100) for name in ("adamw_bf16", "adamw"))
    assert found.mean().item() == pytest.approx(expected.mean().item(), rel=0.03)


def test_a_bf16_second_moment_decays():
    layer, optimizer = started("adamw_bf16")
    for at in range(201):
        step(layer, optimizer, torch.zeros_like if at else torch.ones_like)
    assert optimizer.state[layer.weight]["exp_avg_sq"].float().mean() == pytest.approx(0.001 * 0.999**200, rel=0.005)


def test_a_small_8_bit_moment_beside_a_large_one_gives_no_huge_step(monkeypatch):
    from bitsandbytes.backends.cpu import ops

    def to_the_nearest(values, code, scales, codes, block):  # as on a GPU. The CPU's coarser table never gives zero.
        blocks = torch.nn.functional.pad(values, (0, -len(values) % block)).view(-1, block)
        scales.copy_(blocks.abs().amax(1))
        codes.copy_(((blocks / scales[:, None]).flatten()[: len(values), None] - code).abs().argmin(1))

    monkeypatch.setattr(ops, "_quant_blockwise_fp32_direct", to_the_nearest)
    layer, optimizer = started("adamw_8bit")
    start = flat(layer.parameters())
    step(layer, optimizer, lambda weight: torch.full_like(weight, 1e-4).index_fill(-1, torch.tensor(0), 1))
    step(layer, optimizer, torch.zeros_like)
    assert (flat(layer.parameters()) - start).abs().max() < 2e-3


@pytest.mark.parametrize("name", LEAN)
@pytest.mark.parametrize(("gradient", "loss"), [(math.nan, 0.0), (math.inf, 0.0), (1.0, math.inf)])
def test_a_step_that_is_not_finite_is_not_taken(name, gradient, loss):
    (layer, optimizer), (twin, twins) = started(name), started(name)
    step(layer, optimizer, torch.ones_like)
    step(layer, optimizer, lambda weight: torch.full_like(weight, gradient), max_norm=1.0, loss=loss)
    step(twin, twins, torch.ones_like)
    torch.testing.assert_close(layer.state_dict(), twin.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state_dict()["state"], twins.state_dict()["state"], rtol=0, atol=0)


def test_the_norm_of_bf16_gradients_is_not_rounded():
    layer, _ = started("adamw_bf16")
    for weight in layer.parameters():
        weight.grad = torch.ones_like(weight)
    assert gradient_norm(layer).item() == pytest.approx(math.sqrt(102 * 99), rel=1e-6)


def test_8_bits_are_refused_on_a_mac_and_without_their_library(monkeypatch):
    with pytest.raises(UserError, match="no kernel for a Mac"):
        require_optimizer(Train(optimizer="adamw_8bit"), torch.device("mps"))
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    require_optimizer(Train(optimizer="adamw_bf16"), torch.device("cpu"))
    with pytest.raises(UserError, match=r"pip install '\.\[memory\]'"):
        require_optimizer(Train(optimizer="adamw_8bit"), torch.device("cpu"))


def test_betas_and_eps_give_the_steps_worked_out_by_hand(run):
    (row,) = rows = pair_rows(1)
    model, first, second = tiny_model(), 0, 0
    start = flat(model.parameters())
    for done in (1, 2, 3):
        loss = -log_prob(model, row["prompt"], row["chosen"]) / (len(row["chosen"]) + 1)
        gradient = flat(torch.autograd.grad(loss, list(model.parameters())))
        first, second = 0.5 * first + 0.5 * gradient, 0.6 * second + 0.4 * gradient**2
        move = 3e-3 * first / (1 - 0.5**done) / ((second / (1 - 0.6**done)).sqrt() + 1e-3)
        torch.nn.utils.vector_to_parameters(expected := flat(model.parameters()) - move, model.parameters())
    settings = ("train.lr=3e-3", "train.schedule=constant", "train.max_grad_norm=0", "train.max_steps=3")
    weights = run("mode=sft", "train.batch_size=1", *settings, "train.betas=[0.5,0.6]", "train.eps=1e-3", rows=rows)
    found = flat(weights.weights()[name] for name, _ in model.named_parameters())
    assert (found - expected).norm() < 1e-3 * (expected - start).norm()


@pytest.mark.parametrize("name", TYPES)
def test_each_optimizer_holds_its_state_in_its_own_type(name, run):
    result = run(f"train.optimizer={name}", "train.max_steps=1", "train.save_every=1")
    stored = FileSystemReader(result.folder / "checkpoints" / "step-1").read_metadata().state_dict_metadata
    assert all(isinstance(entry, TensorStorageMetadata) for entry in stored.values())  # nothing is pickled
    keys = ("model.lm_head.weight", "optimizer.lm_head.weight.exp_avg", "optimizer.lm_head.weight.exp_avg_sq")
    weights, moments = TYPES[name]
    assert [stored[key].properties.dtype for key in keys] == [weights, moments, moments]
    size = sum(entry.size.numel() * entry.properties.dtype.itemsize for entry in stored.values() if entry.size)
    assert checkpoint_bytes(tiny_model().to(weights), with_optimizer=True, optimizer=name) == size


KINDS = {
    "dpo": ("train.batch_size=4", "train.micro_tokens=100"),
    "lora": ("train.batch_size=4", "train.micro_tokens=100", "model.lora.rank=32"),
    "iterative": (*ITERATIVE, f"reward.function={REWARDS}:noisy", "mode.rounds=2", "train.max_steps=2"),
}


@pytest.mark.parametrize("name", LEAN)
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind == "dpo" else pytest.mark.slow) for kind in KINDS]
)
def test_a_run_starts_at_ln_2_and_resumes_bit_for_bit(name, kind, run, stop_at):
    settings = (f"train.optimizer={name}", "train.save_every=1", *KINDS[kind])
    stop_at(4, *settings)
    assert_identical(continued := run(*settings, folder="stopped"), run(*settings))
    assert continued.summary["layout"] == "packed"
    assert continued.curve()[0] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [("mode=reward",), ("mode=sft", "train.precision=bf16"), ("model.lora.rank=4",)])
def test_a_run_in_bf16_follows_one_with_adamw(settings, run):
    usual = (*settings, "train.batch_size=4", "train.micro_tokens=100")
    found, expected = run(*usual, "train.optimizer=adamw_bf16"), run(*usual)
    for name in ("train/loss", "train/grad_norm"):
        assert found.curve(name) == pytest.approx(expected.curve(name), rel=0.02)


EIGHT, BF16, FSDP = "train.optimizer=adamw_8bit", "train.optimizer=adamw_bf16", "parallel=fsdp"
JOBS = {"8bit-fsdp": [EIGHT, FSDP], "bf16-ddp": [BF16], "bf16-fsdp": [BF16, FSDP]}
MORE_JOBS = {
    "8bit-ddp": [EIGHT],
    "bf16-fsdp-lora": [BF16, FSDP, "model.lora.rank=4", "mode=reward"],
    "bf16-fsdp-autocast": [BF16, FSDP, "train.precision=bf16", "mode=sft"],
    "bf16-ddp-qlora": [BF16, "model.lora.rank=4", "model.quantization=nf4", "train.gradient_checkpointing=true"],
}
on_two_ranks = pytest.mark.xdist_group("optimizers on ranks")


class Jobs:
    """Runs of three steps on two ranks, each left alone and then continued from its first step."""

    def __init__(self, folder, jobs):
        usual = [f"model.path={saved(tiny_model(), folder / 'llama')}", "data=local", "data.eval_fraction=0"]
        usual += [f"data.path={write_rows(folder / 'rows.jsonl', pair_rows(15))}", f"cache_dir={folder / 'cache'}"]
        usual += ["train.lr=1e-3", "train.batch_size=5", "train.micro_tokens=100", "train.precision=fp32"]
        usual += ["train.save_every=1", "train.keep_checkpoints=3", "train.show_replies=0"]
        self.folder, self.overrides = folder, {name: [*usual, *own] for name, own in jobs.items()}
        self.launch({folder / name: name for name in jobs})
        self.launch({self.interrupted(name, "again"): name for name in jobs})

    def launch(self, names):
        jobs = {str(folder): self.overrides[name] for folder, name in names.items()}
        (file := self.folder / "jobs.json").write_text(json.dumps(jobs))
        launch(self.folder, str(file), ranks=2, script=Path(__file__).parents[1] / "distributed" / "jobs.py")

    def interrupted(self, name, label):
        whole, later = Result(self.folder / name), shutil.ignore_patterns("model", "adapter", "step-[23]")
        folder = Path(shutil.copytree(whole.folder, self.folder / f"{name}-{label}", ignore=later))
        (folder / "summary.json").write_text(json.dumps(whole.summary | {"status": "running"}))
        return folder

    def check(self, name):
        """A restart gives each replica the one saved copy, so it also shows replicas that have drifted apart."""
        whole, alone = Result(self.folder / name), run_in_process(self.folder / f"{name}-alone", *self.overrides[name])
        assert (whole.summary["world_size"], len(whole.curve())) == (2, 3)
        assert_identical(Result(self.folder / f"{name}-again"), whole)
        for curve in ("train/loss", "train/grad_norm"):
            assert whole.curve(curve) == pytest.approx(alone.curve(curve), rel=0.02)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return Jobs(tmp_path_factory.mktemp("optimizers"), JOBS)


@pytest.fixture(scope="module")
def more(tmp_path_factory):
    return Jobs(tmp_path_factory.mktemp("optimizers"), MORE_JOBS)


@on_two_ranks
@pytest.mark.parametrize("name", JOBS)
@pytest.mark.slow
def test_two_ranks_follow_one_and_resume_bit_for_bit(two, name):
    two.check(name)


@pytest.mark.slow
@on_two_ranks
@pytest.mark.parametrize("name", MORE_JOBS)
def test_they_do_so_with_adapters_and_in_bf16_arithmetic(more, name):
    more.check(name)


@on_two_ranks
@pytest.mark.parametrize(("jobs", "name"), [("two", "bf16-fsdp"), ("more", "8bit-ddp")])
@pytest.mark.slow
def test_a_run_on_two_ranks_resumes_in_one_process(jobs, name, request):
    jobs = request.getfixturevalue(jobs)
    continued = run_in_process(jobs.interrupted(name, "on-one"), *jobs.overrides[name])
    assert continued.curve() == pytest.approx(Result(jobs.folder / name).curve(), rel=0.02)


@on_two_ranks
@pytest.mark.slow
def test_sharded_8_bit_moments_are_refused_on_another_number_of_ranks_and_the_weights_export(two):
    folder = two.interrupted("8bit-fsdp", "refused")
    with pytest.raises(UserError, match=r"Resume with parallel=fsdp on 2 ranks .*, or export its weights with task="):
        run_in_process(folder, *two.overrides["8bit-fsdp"])
    launch(two.folder, "task=export", f"run_dir={folder}")
    assert list(folder.rglob("model.safetensors"))


def test_a_gpus_bf16_update_is_one_compiled_function_that_equals_the_plain_update(monkeypatch):
    graphs = fresh_compiler(monkeypatch, runs_as_traced=True)
    assert _compiled_step_is_right.__wrapped__(torch.device("cpu")) and len(graphs) == 1
