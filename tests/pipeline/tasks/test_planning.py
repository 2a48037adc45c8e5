import pytest
import torch

from data.errors import UserError
from tests.support import configure, launch, pair_rows, snapshot
from tests.trainers.memory.shapes import WEIGHTS_8B, write_config
from trainers.models import precision as precisions
from trainers.models.roles import policy_files
from trainers.models.tiny import tiny_tokenizer

QLORA = ("model.lora.rank=16", "model.quantization=nf4")


@pytest.fixture
def plan(run, tmp_path):
    """Plans for Llama 3 8B, of which there is only the config."""
    model = write_config(tmp_path / "8b")
    return lambda *more, **options: run("task=plan", model, "train.precision=auto", *more, **options).summary["plan"]


def test_the_plan_is_for_the_gpus_that_are_named(plan):
    one, eight = (plan("parallel=fsdp", "plan.gpu_gb=80", f"plan.gpus={count}") for count in (1, 8))
    assert (one["device"], one["memory_gb"], one["fits"], eight["fits"], eight["advice"]) == (
        "cuda",
        80,
        False,
        True,
        [],
    )
    for found, count in ((one, 1), (eight, 8)):
        held = [found["parts"][name] for name in ("weights", "gradients", "optimizer")]
        assert held == pytest.approx([size * WEIGHTS_8B / count / 1e9 for size in (4, 4, 8)], abs=0.01)
        assert found["peak_gb"] == pytest.approx(sum(found["parts"].values()), abs=0.01)


def test_a_kind_of_gpu_gives_the_memory_and_an_estimate_of_the_time(run, capsys):
    def plan(*settings):
        return run("task=plan", "train.precision=auto", *settings).summary["plan"]

    h100 = plan("plan.gpu=H100")
    assert (h100["gpu"], h100["memory_gb"], h100["precision"], h100["cuda_graphs"]) == ("H100", 85, "bf16", True)
    assert h100["step_seconds"] == pytest.approx(sum(h100["step_parts"].values()), abs=1e-4)
    assert h100["run_seconds"] > h100["steps"] * h100["step_seconds"] > 0
    assert "Estimated time on the H100" in capsys.readouterr().out
    t4 = plan("plan.gpu=t4", "plan.gpu_gb=10")
    assert (t4["memory_gb"], t4["precision"], t4["cuda_graphs"]) == (10, "fp16", False)
    assert t4["step_seconds"] > h100["step_seconds"]
    assert plan("plan.gpu_gb=10")["step_seconds"] is None


@pytest.mark.parametrize(
    "setting", ["train.optimizer=adamw_bf16", "train.precision=fp32", "train.optimizer=adamw_8bit"]
)
def test_a_plan_for_an_old_gpu_has_the_precision_that_a_run_on_it_takes(setting, run, monkeypatch):
    found = run("task=plan", "train.precision=auto", "plan.gpu=v100", setting).summary["plan"]["precision"]
    monkeypatch.setattr(precisions, "is_ampere", lambda device: False)
    config = configure("train.precision=auto", setting)
    assert precisions.PRECISIONS[found] == precisions.compute_precision(
        config, torch.device("cuda"), policy_files(config)
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["plan.gpu=h1000"], "plan.gpu=h1000 is unknown. Choose from: t4, .*h100"),
        (["plan.gpu=t4", "train.precision=bf16"], "no bf16 products. Set train.precision=auto"),
        (["plan.gpu=h100", "plan.gpus=9", "parallel=hsdp"], "nodes of equal size.* Set plan.gpus=10,"),
    ],
)
def test_an_unknown_gpu_or_a_precision_that_it_lacks_is_refused(settings, words, run):
    with pytest.raises(UserError, match=words):
        run("task=plan", *settings)


def test_a_plan_with_little_to_spare_says_so_and_is_advised_more_room(plan, capsys):
    fixed = ("train.micro_tokens=2048", "train.gradient_checkpointing=false", "data.max_length=1024")
    roomy = plan(*fixed, "plan.gpu_gb=500")
    assert not roomy["marginal"] and "marginal" not in capsys.readouterr().out
    memory = f"plan.gpu_gb={roomy['peak_gb'] + 0.3}"
    tight = plan(*fixed, memory)
    assert tight["fits"] and tight["marginal"] and "the run is marginal on a GPU" in capsys.readouterr().out
    assert plan(*fixed, memory, *tight["advice"])["peak_gb"] < 0.95 * tight["memory_gb"]


def test_replicas_add_their_buckets_and_share_nothing(plan):
    parts = plan("plan.gpu_gb=200", "plan.gpus=8", "train.gradient_checkpointing=true")["parts"]
    assert [parts["weights"], parts["gradients"]] == pytest.approx(
        [4 * WEIGHTS_8B / 1e9, 8 * WEIGHTS_8B / 1e9], abs=0.01
    )


@pytest.mark.parametrize(
    ("length", "gb", "checkpointing"),
    [(1024, 16, "checkpointing"), (32768, 24, "checkpointing, tiled feed-forward layers, offloading")],
)
def test_an_8b_model_fits_a_small_gpu_with_qlora(length, gb, checkpointing, plan):
    found = plan(*QLORA, f"data.max_length={length}", f"plan.gpu_gb={gb}")
    assert found["fits"] and found["peak_gb"] < gb and found["checkpointing"] == checkpointing
    # 6.98B weights at 4.127 bits, 1.05B at 16, and 41.9M of adapters at 32.
    assert found["parts"]["weights"] == pytest.approx(3.601 + 2.102 + 0.168, abs=0.005)


def test_without_a_tokenizer_it_says_what_it_assumes(plan, capsys):
    found = plan("plan.gpu_gb=80", "train.epochs=3", "data.max_length=100")
    assert (found["steps"], found["tokens"]) == (3 * 16 // 8, 3 * 16 * (1 + 2 * 99))
    assert "data.max_length=100" in found["assumed"] and found["assumed"] in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        (["plan.gpu_gb=100"], ["train.optimizer=adamw_8bit"]),
        (["plan.gpu_gb=24"], ["model.lora.rank=16"]),
        (["plan.gpu_gb=12"], list(QLORA)),
        (["plan.gpu_gb=80", "plan.gpus=8"], ["parallel=fsdp"]),
        (["plan.gpu_gb=30", "plan.gpus=32", "parallel=hsdp"], ["parallel=fsdp"]),
        pytest.param(  # adamw_bf16 would fit, and would be refused
            ["plan.gpu_gb=80", "train.precision=fp16"], ["model.lora.rank=16"], marks=pytest.mark.slow
        ),
        pytest.param(
            ["plan.gpu_gb=24", *QLORA, "train.micro_tokens=1000000", "train.batch_size=256"],
            ["train.micro_tokens=null"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            ["plan.gpu_gb=12", *QLORA, "train.gradient_checkpointing=false"],
            ["train.gradient_checkpointing=auto"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_advice_is_the_cheapest_change_and_works_as_given(given, advice, plan):
    found = plan(*given)
    assert (found["fits"], found["advice"]) == (False, advice)
    assert plan(*given, *found["advice"])["fits"]


@pytest.mark.slow
def test_the_advice_keeps_the_longest_half_of_the_length_that_fits(plan):
    usual = ("plan.gpu_gb=24", *QLORA)
    (advice,) = plan(*usual, "data.max_length=131072")["advice"]
    length = int(advice.removeprefix("data.max_length="))
    assert (
        length >= 32768 and plan(*usual, advice)["fits"] and not plan(*usual, f"data.max_length={2 * length}")["fits"]
    )


@pytest.mark.slow
def test_a_model_that_no_gpu_holds_is_given_more_of_them(run, tmp_path):
    model = write_config(tmp_path / "wide", num_hidden_layers=32, intermediate_size=2**17)  # 54B weights
    usual = ["task=plan", model, "train.precision=auto", "model.lora.rank=1", "model.lora.targets=[q_proj]"]
    advice = run(*usual, "plan.gpu_gb=24").summary["plan"]["advice"]
    gpus = int(advice[0].removeprefix("plan.gpus="))
    assert advice[1:] == ["parallel=fsdp"] and gpus > 2 * 54 / 24
    for count in (gpus, gpus // 2):
        found = run(*usual, "plan.gpu_gb=24", "parallel=fsdp", f"plan.gpus={count}").summary["plan"]
        assert (found["fits"] and not found["marginal"]) == (count == gpus)
    hopeless = run(*usual, "plan.gpu_gb=4").summary["plan"]  # one block is too large
    assert (hopeless["fits"], hopeless["advice"]) == (False, [])


@pytest.mark.parametrize("mode", ["sft", "dpo", "kto", "reward"])
def test_it_counts_the_steps_and_tokens_that_training_takes(mode, run):
    usual = (f"mode={mode}", "train.batch_size=4", "train.max_steps=3")
    planned, trained = run("task=plan", *usual).summary["plan"], run(*usual).summary
    assert (planned["steps"], planned["tokens"]) == (trained["steps"], trained["work"]["tokens"])
    assert planned["phases"]["steps"] == pytest.approx(trained["memory"]["peak_gb"], abs=0.002)
    assert (planned["device"], planned["fits"], planned["micro_tokens"], planned["assumed"]) == ("cpu", True, 768, None)


def test_rounds_add_sampling_a_second_model_and_the_reward_model(plan, tmp_path):
    judge = write_config(tmp_path / "judge", num_hidden_layers=16, num_labels=1).removeprefix("model.")
    found = plan("mode=iterative", "reward=model", f"reward.{judge}", "plan.gpu_gb=200")["phases"]
    assert found["scoring"] > 8 * WEIGHTS_8B / 1e9
    # The policy in fp32, and in bf16 the embeddings and 16 blocks of 218M.
    assert found["rewards"] == pytest.approx(4 * WEIGHTS_8B / 1e9 + 2 * (0.525 + 16 * 0.218), abs=1)
    # 16 prompts of 960 tokens with four replies of 64, each token with 32 x 2,048 numbers of two bytes.
    assert found["sampling"] > 4 * WEIGHTS_8B / 1e9 + 16 * (960 + 4 * 64) * 32 * 2048 * 2 / 1e9


def test_a_plan_is_made_anew_and_makes_way_for_its_run(run):
    sizes = [run("task=plan", f"plan.gpu_gb={gb}", folder="same").summary["plan"]["memory_gb"] for gb in (16, 24)]
    assert sizes == [16, 24]
    trained = run("train.max_steps=1", folder="same")
    assert trained.summary["steps"] == 1 and "plan" not in trained.summary
    before = snapshot(trained.folder)
    with pytest.raises(UserError, match="task was train"):
        run("task=plan", "train.max_steps=1", folder="same")
    assert snapshot(trained.folder) == before


@pytest.mark.slow
def test_the_command_prints_the_parts_and_the_advice(tmp_path):
    printed = launch(tmp_path, "task=plan", write_config(tmp_path / "8b"), "plan.gpu_gb=24").stdout
    for words in ("optimizer", "64.24", "12 steps", "does not fit a GPU with 24.0 GB", "with: model.lora.rank=16"):
        assert words in printed


def test_with_a_tokenizer_the_data_decide(plan, tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path / "8b")
    rows = pair_rows(8)
    short, long = (
        plan(*QLORA, "plan.gpu_gb=24", "data.max_length=32768", rows=[*rows[1:], rows[0] | {"chosen": "a" * size}])
        for size in (10, 30000)
    )
    assert (short["checkpointing"], long["tokens"] - short["tokens"]) == ("no checkpointing", 29990)
    assert long["checkpointing"].startswith("checkpointing")


def test_sharded_training_shows_no_completions_and_sharded_rounds_sample_on_one_copy_in_bf16(plan):
    eight = ("plan.gpus=8", "plan.gpu_gb=40")
    assert plan(*eight, "train.show_replies=1", "data.eval_fraction=0.2")["advice"] == ["parallel=fsdp"]
    rounds = plan(*eight, "parallel=fsdp", "mode=iterative", "reward=brevity")
    assert 2.5 * WEIGHTS_8B / 1e9 < rounds["phases"]["sampling"] < 4 * WEIGHTS_8B / 1e9
