import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from data.errors import UserError
from tests.hooks import CALLBACK, after_steps
from tests.support import Result, pair_rows, write_rows
from tests.tiny import TOKENIZER, log_prob, saved, tiny_model
from tests.trainers.architectures import build
from trainers.training.sequence_trainer import SequenceTrainer


def plain_loop(loss_of, steps, max_norm=1.0, decay=0.0):
    """The textbook loop, one sequence at a time with a live reference."""
    policy, reference, curve = tiny_model(), tiny_model().requires_grad_(False), []
    groups = [
        {"params": [p for p in policy.parameters() if p.ndim == dims], "weight_decay": decay * (dims - 1)}
        for dims in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    for _ in range(steps):
        loss = loss_of(policy, lambda *text: log_prob(policy, *text) - log_prob(reference, *text))
        loss.backward()
        curve += [loss.item(), torch.nn.utils.clip_grad_norm_(policy.parameters(), max_norm).item()]
        optimizer.step()
        optimizer.zero_grad()
    return curve


def both_curves(result):
    return [value for pair in zip(result.curve(), result.curve("train/grad_norm"), strict=True) for value in pair]


IN_ORDER = ("data.shuffle=false", "train.schedule=constant", "train.epochs=4")


@pytest.mark.parametrize(("max_norm", "decay"), [(0.05, 0), (0, 5.0)])
def test_dpo_follows_a_plain_loop_with_a_live_reference(run, max_norm, decay):
    rows = pair_rows(3)

    def loss(policy, ratio):
        margins = [ratio(r["prompt"], r["chosen"]) - ratio(r["prompt"], r["rejected"]) for r in rows]
        return -torch.nn.functional.logsigmoid(0.1 * torch.stack(margins)).mean()

    settings = (f"train.max_grad_norm={max_norm}", f"train.weight_decay={decay}", "train.batch_size=3")
    expected = plain_loop(loss, 4, max_norm or math.inf, decay)
    assert both_curves(run(*IN_ORDER, *settings, rows=rows)) == pytest.approx(expected, rel=1e-4)


def test_kto_follows_a_plain_loop_with_its_kl_taken_over_the_whole_step(run):
    rows = [{"prompt": r["prompt"], "completion": r["chosen"], "label": at != 1} for at, r in enumerate(pair_rows(3))]

    def loss(policy, ratio):
        mismatched = [ratio(rows[at]["prompt"], rows[(at + 1) % 3]["completion"]) for at in range(3)]
        kl = torch.stack(mismatched).mean().clamp(min=0).detach()
        gains = [(ratio(r["prompt"], r["completion"]) - kl) * (1 if r["label"] else -1) for r in rows]
        return (1 - torch.sigmoid(0.1 * torch.stack(gains))).mean()

    result = run("mode=kto", "mode.balance=false", *IN_ORDER, "train.batch_size=3", "train.micro_tokens=1", rows=rows)
    assert max(result.curve("train/kl")) > 0.1
    assert both_curves(result) == pytest.approx(plain_loop(loss, 4), rel=1e-4)


def test_sft_weighs_replies_of_2_and_50_tokens_by_token(run):
    rows = [{"prompt": "Short?", "completion": "y"}, {"prompt": "Long?", "completion": "n" * 49}]

    def loss(policy, ratio):
        return -sum(log_prob(policy, row["prompt"], row["completion"]) for row in rows) / 52

    result = run("mode=sft", *IN_ORDER, "train.batch_size=2", "train.micro_tokens=1", rows=rows)
    assert both_curves(result) == pytest.approx(plain_loop(loss, 4), rel=1e-4)


@pytest.mark.parametrize("mode", ["sft", "dpo", "kto", "reward"])
def test_micro_batch_size_layout_and_checkpointing_do_not_change_the_curve(run, mode, tmp_path):
    def curves(at, *settings):
        result = run(f"mode={mode}", "train.max_steps=3", f"cache_dir={tmp_path / str(at)}", *settings)
        return both_curves(result)

    whole = curves(0, "train.micro_tokens=100000", "train.layout=packed")
    others = [
        ["train.micro_tokens=1"],
        ["train.micro_tokens=300", "train.gradient_checkpointing=true"],
        ["train.micro_tokens=500", "train.layout=padded"],
    ]
    for at, settings in enumerate(others, 1):
        assert curves(at, *settings) == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize(("mode", "expected"), [("dpo", math.log(2)), ("kto", 0.5)])
def test_first_step_rewards_are_zero_with_dropout_in_the_config(run, mode, expected, tmp_path):
    folder = saved(build("gpt2", attn_pdrop=0.5, resid_pdrop=0.5, embd_pdrop=0.5), tmp_path / "dropout")
    result = run(f"mode={mode}", f"model.path={folder}", "train.max_steps=1", "train.gradient_checkpointing=true")
    assert result.curve() == pytest.approx([expected], abs=1e-5)
    assert result.curve("train/rewards/chosen") == pytest.approx([0], abs=1e-4)


@pytest.mark.parametrize("family", ["bloom", "gemma2"])
def test_a_saved_model_of_another_family_trains_and_replies(run, family, pairs, tmp_path):
    model = build(family)
    settings = (
        "train.max_steps=1",
        f"data.eval_path={pairs}",
        "data.max_eval_examples=1",
        "data.take=first",
        "train.show_replies=1",
    )
    result = run(f"model.path={saved(model, tmp_path / family)}", *settings, "sampling.max_new_tokens=4")
    row = pair_rows(1)[0]
    assert result.summary["layout"] == {"bloom": "padded", "gemma2": "packed"}[family]
    assert result.curve("eval/logps/chosen")[0] == pytest.approx(log_prob(model, row["prompt"], row["chosen"]).item())
    assert result.summary["replies"][0].keys() == {"prompt", "before", "after"}


def test_bf16_stays_near_fp32_and_keeps_fp32_weights(run):
    exact, half = run("mode=sft"), run("mode=sft", "train.precision=bf16")
    assert half.curve() != exact.curve()
    assert half.curve() == pytest.approx(exact.curve(), rel=2e-3)
    assert {weight.dtype for weight in half.weights().values()} == {torch.float32}


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_step_that_is_not_finite_stops_before_the_update(run, fault, tmp_path):
    seen = {}

    def spoil(model):
        if fault == "loss":
            model.model.norm.register_forward_hook(lambda module, inputs, output: output * math.nan)
        else:
            model.model.norm.weight.register_hook(lambda gradient: gradient * math.inf)
        seen.update(model=model, weights={name: w.clone() for name, w in model.state_dict().items()})

    with after_steps(1, spoil), pytest.raises(UserError, match=r"Step 2 .* before the update"):
        run(CALLBACK, folder="spoiled")
    torch.testing.assert_close(seen["model"].state_dict(), seen["weights"], rtol=0, atol=0)
    result = Result(tmp_path / "spoiled")
    assert (result.summary["status"], len(result.curve())) == ("failed", 1)
    assert not (result.folder / "model").exists()


def test_kto_data_sorted_by_label_is_mixed_anew_each_epoch(run, monkeypatch):
    step, batches = SequenceTrainer.queue, []
    monkeypatch.setattr(
        SequenceTrainer, "queue", lambda self, batch, lr: batches.append(batch.step.examples) or step(self, batch, lr)
    )
    rows = [{"prompt": f"{at}?", "completion": "ok", "label": at < 16} for at in range(32)]
    run("mode=kto", "train.epochs=2", "train.batch_size=16", rows=rows)
    assert all({example.label for example in batch} == {True, False} for batch in batches)
    first, second = ([tuple(e.prompt) for batch in epoch for e in batch] for epoch in (batches[:2], batches[2:]))
    assert first != second
    assert len(set(first)) == 32
    assert set(first) == set(second)


def test_a_prompt_that_fills_the_length_is_cut_counted_and_gives_a_finite_loss(run):
    rows = [row | {"prompt": "long " * 40 + row["prompt"]} for row in pair_rows(8)]
    result = run("data.max_length=32", "mode.loss=ipo", rows=rows)
    assert result.summary["data"]["train"]["truncated"] == 8
    assert result.curve() == pytest.approx([25], abs=1e-3)


def test_evaluation_counts_every_example_once_before_during_and_after(run, tmp_path):
    rows = pair_rows(21)[16:]
    held_out = write_rows(tmp_path / "held-out.jsonl", rows)
    result = run("mode=sft", f"data.eval_path={held_out}", "train.max_steps=5", "train.eval_every=2")
    assert [line["step"] for line in result.lines()] == [0, 1, 2, 3, 4, 5]
    assert [line["step"] for line in result.lines() if "eval/loss" in line] == [0, 2, 4, 5]
    tokens = sum(len(row["chosen"]) + 1 for row in rows)
    trained = AutoModelForCausalLM.from_pretrained(result.folder / "model")
    for model, name in ((tiny_model(), "eval_before"), (trained, "eval")):
        expected = -sum(log_prob(model, row["prompt"], row["chosen"]).item() for row in rows) / tokens
        assert result.summary[name]["loss"] == pytest.approx(expected, rel=1e-5)


def test_each_source_of_a_mix_gets_its_own_figures(run, tmp_path, pairs):
    other = write_rows(tmp_path / "other.jsonl", pair_rows(20)[16:])
    mine = (f"+data.sources.mine.path={other}", f"+data.sources.mine.eval_path={other}")
    figures = run(f"data.eval_path={pairs}", *mine).summary["eval"]
    assert figures["local/loss"] != figures["mine/loss"]
    assert figures["loss"] == pytest.approx((16 * figures["local/loss"] + 4 * figures["mine/loss"]) / 20)


def test_one_runs_model_is_the_next_ones_policy_and_reference(run):
    model = run("mode=sft").folder / "model"
    assert AutoTokenizer.from_pretrained(model).chat_template == TOKENIZER.chat_template
    assert run(f"model.path={model}").curve()[0] == pytest.approx(math.log(2), abs=1e-5)
    rows, trained = pair_rows(8), AutoModelForCausalLM.from_pretrained(model)
    ratios = [
        log_prob(trained, r["prompt"], r["chosen"]) - log_prob(tiny_model(), r["prompt"], r["chosen"]) for r in rows
    ]
    result = run(f"model.path={model}", "model.reference=tiny", rows=rows)
    assert result.curve("train/rewards/chosen") == pytest.approx([0.1 * sum(ratios).item() / 8], rel=1e-4)


def test_a_base_model_gets_chatml_and_the_saved_model_stops(run, tmp_path):
    folder = saved(tiny_model(), tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    question = [{"role": "user", "content": "Ready?"}]
    rows = [{"prompt": question, "completion": [{"role": "assistant", "content": "Go"}]}] * 2
    settings = ("train.batch_size=2", "train.epochs=40", "train.lr=5e-3")
    model = run("mode=sft", f"model.path={folder}", *settings, rows=rows).folder / "model"
    tokenizer = AutoTokenizer.from_pretrained(model)
    inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(model).generate(**inputs, max_new_tokens=20)
    assert tokenizer.decode(output[0]).endswith("<|im_start|>assistant\nGo<|im_end|>")


class TestReferenceCache:
    def test_only_what_the_run_uses_is_scored(self, run):
        assert run("train.max_steps=1").summary["reference"] == {"scored": 16, "cached": 0}
        assert run().summary["reference"] == {"scored": 16, "cached": 16}

    def test_another_beta_rate_or_folder_scores_nothing(self, run, tmp_path):
        first = run(f"model.path={saved(tiny_model(), tmp_path / 'a')}")
        moved = f"model.path={(tmp_path / 'a').rename(tmp_path / 'b')}"
        assert run(moved, "mode.beta=0.5", "train.lr=1e-4").summary["reference"] == {
            "scored": 0,
            "cached": 32,
        }
        assert run(moved).curve() == first.curve()

    def test_new_weights_config_precision_or_tokens_are_scored_again(self, run, tmp_path):
        model, path = tiny_model(), f"model.path={tmp_path / 'model'}"
        saved(model, tmp_path / "model")
        run(path)
        assert run(path, "train.precision=bf16").summary["reference"]["cached"] == 0
        assert (
            run(path, rows=[row | {"chosen": " Fine."} for row in pair_rows(16)]).summary["reference"]["scored"] == 16
        )
        assert 0 < run(path, "data.max_length=64").summary["reference"]["scored"] < 32
        model.config.rms_norm_eps = 1e-3
        saved(model, tmp_path / "model")
        assert run(path).summary["reference"]["cached"] == 0
        model.model.norm.weight.data[0] += 0.5
        saved(model, tmp_path / "model")
        assert run(path).summary["reference"]["cached"] == 0

    def test_a_damaged_file_is_scored_again(self, run, tmp_path, caplog):
        first = run()
        (file,) = (tmp_path / "cache").rglob("*.scores")
        file.write_bytes(file.read_bytes()[:-1] + b"\x01")
        assert run().curve() == first.curve()
        assert "damaged" in caplog.text


@pytest.mark.hub
@pytest.mark.parametrize("mode", ["dpo", *(pytest.param(mode, marks=pytest.mark.slow) for mode in ("sft", "kto"))])
@pytest.mark.slow
def test_a_real_model_trains_packed_on_hh(run, mode, shared, monkeypatch):
    monkeypatch.setenv("PREFTUNE_DATA_ROOT", str(shared / "data"))
    limits = ("data.max_examples=4", "data.max_eval_examples=2", "data.max_length=64", "train.batch_size=4")
    summary = run(f"mode={mode}", "data=hh", "model=pythia", "train.lr=1e-6", *limits).summary
    assert (summary["status"], summary["layout"], summary["steps"]) == ("finished", "packed", 1)
