"""Training by the memory estimate, and recovering when it was wrong."""

import pytest
import torch
from transformers import BertConfig, BertForSequenceClassification

from data.errors import UserError
from pipeline.process.launch import cause_of
from pipeline.setup.memory import reward_bytes
from pipeline.setup.schedule import Schedule
from tests.support import REWARDS, configure, pair_rows, write_rows
from tests.tiny import TOKENIZER, saved
from tests.trainers.architectures import build
from tests.trainers.memory.shapes import write_config
from trainers.distributed.ranks import join_ranks
from trainers.memory.devices import Device
from trainers.models.files import ModelFiles
from trainers.models.precision import PRECISIONS
from trainers.models.tiny import tiny_tokenizer
from trainers.rewards.classifier import Classifier
from trainers.scoring.budget import sampling_budget
from trainers.scoring.scorer import Scorer
from trainers.training import loop
from trainers.training.sequence_trainer import SequenceTrainer

EVALUATED = ("data.eval_fraction=0.25", "train.batch_size=4")


@pytest.fixture
def machine(monkeypatch):
    """Gives the CPU so many bytes, and so many with its swap space."""

    def set_memory(memory, limit=None, kind="cpu"):
        device = Device(kind, memory, limit or memory, host=memory)
        for module in ("pipeline.setup.memory", "trainers.scoring.budget"):
            monkeypatch.setattr(f"{module}.this_device", lambda *_: device)

    return set_memory


@pytest.fixture
def fails(monkeypatch):
    """Makes a pass run out of memory after its forward part, where `too_much(tokens, scorer)` says so."""

    def set_rule(too_much):
        forward, failed = Scorer.forward, []

        def limited(self, batch, *others, **options):
            scores = forward(self, batch, *others, **options)
            if too_much(batch.input_ids.numel(), self):
                failed.append(batch.input_ids.numel())
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
            return scores

        monkeypatch.setattr(Scorer, "forward", limited)
        return failed

    return set_rule


def assert_same(result, expected):
    for name in ("train/loss", "train/grad_norm", "eval/loss"):
        assert result.curve(name) == pytest.approx(expected.curve(name), rel=1e-4)
    torch.testing.assert_close(result.weights(), expected.weights(), rtol=0, atol=1e-4)


def test_less_memory_gives_smaller_micro_batches_then_checkpointing_and_the_same_result(run, machine, capsys):
    rows = [row | {"prompt": row["prompt"] + " and so on" * 20} for row in pair_rows(16)]
    expected = run(rows=rows)
    roomy = expected.summary["memory"]
    assert (roomy["micro_tokens"], roomy["checkpointing"]) == (768, "no checkpointing")
    assert "To fit" not in capsys.readouterr().out
    machine(roomy["peak_gb"] * 1e9 - 1e6)
    tight = run(rows=rows)
    assert tight.summary["memory"]["micro_tokens"] < 768 and "To fit the memory" in capsys.readouterr().out
    recomputed = run("train.micro_tokens=768", rows=rows)
    assert recomputed.summary["memory"]["checkpointing"] == "checkpointing"
    assert_same(tight, expected)
    assert_same(recomputed, expected)


@pytest.mark.parametrize("mode", ["mode=dpo", f"mode=iterative reward=function reward.function={REWARDS}:noisy"])
def test_a_run_that_cannot_fit_is_refused_before_any_weights_load(mode, run, machine, tmp_path):
    usual = [write_config(tmp_path / "8b"), *mode.split()]
    tiny_tokenizer().save_pretrained(tmp_path / "8b")
    machine(80e9)
    with pytest.raises(UserError, match=r"does not fit this CPU with 80.0 GB.* at least 128.5 GB") as raised:
        run(*usual)
    advice = str(raised.value).rpartition("with: ")[2].split()
    with pytest.raises(UserError, match=r"has no model\.safetensors"):  # the folder has no weights
        run(*usual, *advice)


def test_a_run_that_swap_space_or_mapped_files_can_carry_is_only_warned_of(run, machine, tmp_path, caplog):
    tiny_tokenizer().save_pretrained(tmp_path / "8b")
    for limit, stored, settings in ((32e9, "bfloat16", []), (None, "float32", ["model.lora.rank=2"])):
        machine(4e9, limit)
        caplog.clear()
        with pytest.raises(UserError, match=r"has no model\.safetensors"):
            run(write_config(tmp_path / "8b", dtype=stored, num_hidden_layers=4), *settings)
        assert "may not fit this CPU with 4.0 GB" in caplog.text


@pytest.mark.parametrize("mode", ["dpo", "kto"])
def test_a_step_that_runs_out_of_memory_is_repeated_in_halves(mode, run, fails, caplog):
    usual, partly_done = (f"mode={mode}", "data.eval_fraction=0.25", "train.epochs=2", "train.micro_tokens=300"), []
    expected = run(*usual)

    def too_much(tokens, scorer):  # once, with the gradient of an earlier micro-batch standing
        partly_done.extend([tokens] * (scorer.model.model.norm.weight.grad is not None))
        return len(partly_done) == 2 and not failed

    failed = fails(too_much)
    result = run(*usual)
    assert failed and "Out of memory. Continuing with train.micro_tokens=" in caplog.text
    assert 100 < result.summary["memory"]["micro_tokens"] <= 150
    assert_same(result, expected)


def test_a_reference_pass_that_runs_out_of_memory_is_repeated_in_halves(run, fails, tmp_path):
    expected = run(*EVALUATED)
    failed = fails(lambda tokens, scorer: tokens > 150 and not torch.is_grad_enabled())
    assert_same(run(*EVALUATED, f"cache_dir={tmp_path / 'empty'}"), expected)
    assert 1 <= len(failed) <= 3


def test_an_evaluation_that_halves_the_micro_batch_also_halves_the_step_prepared_ahead(run, fails):
    usual, with_gradient = ("data.eval_fraction=0.5", "train.batch_size=4", "train.epochs=2", "train.eval_every=1"), []
    # The second run finds the reference's scores, so its first large pass without gradient is an evaluation.
    expected = run(*usual)

    def too_much(tokens, scorer):
        if tokens > 150 and (with_gradient or not torch.is_grad_enabled()):
            with_gradient.append(torch.is_grad_enabled())
        return tokens > 150 and bool(with_gradient)

    fails(too_much)
    assert_same(run(*usual), expected)
    assert set(with_gradient) == {False}


def test_no_room_to_prepare_the_next_step_does_not_repeat_this_one(run, monkeypatch):
    expected, prepare, calls = run("train.batch_size=4"), SequenceTrainer.prepare, []

    def failing(self, step):
        calls.append(None)
        if len(calls) == 2:
            raise MemoryError
        return prepare(self, step)

    monkeypatch.setattr(SequenceTrainer, "prepare", failing)
    assert_same(run("train.batch_size=4"), expected)


def test_one_example_over_the_budget_gets_checkpointing_if_that_is_allowed(run, fails):
    expected = run("train.micro_tokens=10")
    fails(lambda tokens, scorer: torch.is_grad_enabled() and "forward" not in vars(scorer.model.model.layers[0]))
    result = run("train.micro_tokens=10")
    assert (result.summary["memory"]["micro_tokens"], result.summary["memory"]["checkpointing"]) == (
        10,
        "checkpointing",
    )
    assert_same(result, expected)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        run("train.gradient_checkpointing=false")
    assert "a lower train.micro_tokens cannot help" in cause_of(raised.value)


def test_a_step_is_not_repeated_once_the_optimizer_has_begun(run, monkeypatch):
    calls = []

    def failing(*arguments):
        calls.append(None)
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(loop, "update", failing)
    with pytest.raises(UserError, match="Step 1 ran out of memory in the optimizer"):
        run()
    assert len(calls) == 1


def test_a_schedules_lengths_are_those_of_its_steps_also_in_a_mix(run, tmp_path, monkeypatch):
    schedules, lengths = [], Schedule.lengths
    monkeypatch.setattr(Schedule, "lengths", lambda self: schedules.append(self) or lengths(self))
    other = write_rows(tmp_path / "other.jsonl", pair_rows(40)[20:])
    mix = [f"+data.sources.other.path={other}", "+data.sources.other.weight=1", "+data.sources.local.weight=2"]
    run("task=plan", *mix, "train.max_steps=3")
    found, examples = lengths(schedules[0]), list(schedules[0].examples())
    assert found.tokens().tolist() == [example.packed_tokens for example in examples]
    assert found.longest.tolist() == [example.longest_response for example in examples]


def test_a_reward_models_size_is_counted_once_and_an_encoders_in_fp32(tmp_path, monkeypatch):
    built, weights = [], ModelFiles.weights
    monkeypatch.setattr(ModelFiles, "weights", lambda *args, **more: built.append(1) or weights(*args, **more))
    config = configure("mode=grpo", "reward=model", f"reward.path={tmp_path}")
    for layers in (1, 2):  # the folder is written anew
        encoder = BertConfig(vocab_size=10, hidden_size=12, num_hidden_layers=layers, num_labels=1)
        encoder.save_pretrained(tmp_path)
        expected = 4 * BertForSequenceClassification(encoder).num_parameters()
        assert [reward_bytes(config, torch.bfloat16) for _ in range(2)] == [expected, expected]
        assert len(built) == layers


@pytest.mark.parametrize(("precision", "copies"), [("fp32", True), ("fp16", False)])
def test_a_loaded_model_in_fp16_samples_without_merged_copies(precision, copies):
    scorer = Scorer(build("llama"), PRECISIONS[precision])
    assert sampling_budget(scorer, configure(), join_ranks()).copies_weights == copies


def test_on_a_gpu_with_room_grpos_reward_model_stays_between_steps(run, machine, tmp_path, monkeypatch):
    encoder = BertConfig(vocab_size=len(TOKENIZER), hidden_size=12, num_hidden_layers=1, num_labels=1)
    usual = [
        "mode=grpo",
        "reward=model",
        f"reward.path={saved(BertForSequenceClassification(encoder), tmp_path / 'r')}",
    ]
    stayed, score = [], Classifier.__call__
    monkeypatch.setattr(Classifier, "__call__", lambda *args: stayed.append(args[0].stays_on_device) or score(*args))
    for memory in (80e9, 0.85e9):  # CUDA's context takes 0.8 GB
        machine(memory, kind="cuda")
        run(*usual, "mode.samples=2", "sampling.max_new_tokens=4", "train.max_steps=2")
    assert stayed == [True, True, False, False]
