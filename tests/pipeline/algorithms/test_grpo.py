"""`mode=grpo` against a plain loop on the same samples, and through restarts."""

import math
import os
import signal
from itertools import groupby
from statistics import fmean, stdev

import pytest
import torch

from data.batching.loader import GlobalLoader
from data.errors import Halted, UserError
from pipeline.evaluation.sampled import SampleEvaluator
from pipeline.process.launch import Interrupted
from pipeline.reporting.diagnoses import diagnose
from pipeline.rollouts.grader import Grader
from pipeline.runs.stored import StoredRun
from tests.pipeline.runs.test_restarts import assert_identical, saved_steps
from tests.pipeline.setup.test_memory import fails  # noqa: F401
from tests.support import REWARDS, Result, launch, pair_rows, write_rows
from tests.tiny import TOKENIZER, saved, tiny_model
from tests.trainers.architectures import build
from trainers.scoring.loaded import LoadedModel
from trainers.scoring.scorer import Scorer
from trainers.training.token_trainer import TokenTrainer

SAMPLES, PROMPTS, NEW_TOKENS, EPS = 4, 2, 6, 1e-4  # a smaller epsilon would turn rounding errors into whole steps
GRPO = (
    *("mode=grpo", f"mode.samples={SAMPLES}", f"train.batch_size={PROMPTS}", f"sampling.max_new_tokens={NEW_TOKENS}"),
    "train.schedule=constant",
    *("reward=function", f"reward.function={REWARDS}:by_ids", f"train.eps={EPS}", "train.max_steps=3"),
)


def distributions(model, line, temperature):
    ids = torch.tensor([line["prompt_ids"] + line["reply_ids"]])
    return (model(ids).logits[0, len(line["prompt_ids"]) - 1 : -1] / temperature).log_softmax(1)


def advantages(batch, scale):
    for start in range(0, len(batch), SAMPLES):
        rewards = [line["reward"] for line in batch[start : start + SAMPLES]]
        known = [reward for reward in rewards if reward is not None]
        for reward in rewards:
            if reward is None or len(known) < 2:
                yield 0
            else:
                yield (reward - fmean(known)) / (stdev(known) + 1e-4 if scale else 1)


def plain_loop(
    result,
    start=tiny_model,
    reference=None,
    *,
    updates=1,
    clip=(0.8, 1.2),
    scale=True,
    drop=False,
    beta=0.0,
    exact=False,
    temperature=1.0,
    weigh=lambda old: 1,
    router=0.0,
):
    """Each step's figures on a run's samples, one sequence at a time through the model's own forward pass."""
    policy, reference, steps = start(), (reference or start)().requires_grad_(False), []
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3, eps=EPS, weight_decay=0)
    for _, lines in groupby(result.lines("samples.jsonl"), key=lambda line: line["step"]):
        batch, olds = list(lines), {}
        for _ in range(updates):
            terms, entropies, kls, balances = [], [], [], []
            for at, (line, advantage) in enumerate(zip(batch, advantages(batch, scale), strict=True)):
                if drop and not line["finished"]:
                    continue
                p, q = (distributions(model, line, temperature) for model in (policy, reference))
                ours, theirs = (side[range(len(side)), line["reply_ids"]] for side in (p, q))
                ratio = (ours - olds.setdefault(at, ours.detach())).exp()
                gain = torch.minimum(ratio * advantage, ratio.clamp(*clip) * advantage) * weigh(olds[at])
                kls.append((p.exp() * (p - q)).sum(1) if exact else ratio * ((theirs - ours).exp() - theirs + ours - 1))
                terms.append(beta * kls[-1] - gain)
                entropies.append(-(p.exp() * p).sum(1))
                if router:
                    ids = torch.tensor([line["prompt_ids"] + line["reply_ids"]])
                    balances.append(policy(ids, output_router_logits=True).aux_loss)
            loss = torch.cat(terms).mean() + router * sum(balances) / len(batch)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            figures = {"loss": loss, "grad_norm": norm}
            figures |= {"kl": torch.cat(kls).mean(), "entropy": torch.cat(entropies).mean()} if beta else {}
            steps.append({name: value.item() for name, value in figures.items()})
            optimizer.step()
            optimizer.zero_grad()
    return steps


def assert_follows(result, expected):
    for name in expected[0]:
        assert result.curve(f"train/{name}") == pytest.approx([step[name] for step in expected], rel=1e-4, abs=1e-6), (
            name
        )


def ending_model():
    """The tiny model, changed so that it ends about half of its replies."""
    model = tiny_model()
    model.generation_config.eos_token_id = list(range(2, 32))
    return model


def test_later_updates_on_a_batch_are_clipped_as_a_plain_loop_clips_them(run):
    result = run(*GRPO, "mode.updates=3", "mode.clip=0.02", "mode.clip_high=0.04", "train.max_steps=6")
    assert_follows(result, plain_loop(result, updates=3, clip=(0.98, 1.04)))
    assert [line["step"] for line in result.lines("samples.jsonl")] == [1] * 8 + [4] * 8
    for side in ("low", "high"):
        assert [share > 0 for share in result.curve(f"train/clip_ratio/{side}_mean")] == [False, True, True] * 2


@pytest.mark.parametrize(("count", "drop_last", "sizes"), [(3, False, [2, 1]), (1, False, [1]), (3, True, [2])])
def test_an_epoch_takes_every_prompt_and_a_partial_batch_is_a_mean_of_its_own(run, count, drop_last, sizes):
    settings = (*GRPO, f"train.max_steps={len(sizes)}", f"train.drop_last={drop_last}")
    result = run(*settings, rows=pair_rows(count))
    samples = result.lines("samples.jsonl")
    assert [len(list(lines)) // SAMPLES for _, lines in groupby(line["step"] for line in samples)] == sizes
    assert len({line["index"] for line in samples}) == sum(sizes) and result.curve("train/epoch")[-1] == 1
    assert_follows(result, plain_loop(result))


def test_a_loss_over_replies_divides_a_partial_batch_by_its_own_number(run):
    settings = (*GRPO, "mode.loss=dr_grpo", "train.max_steps=1")
    norms = [run(*settings, f"train.batch_size={size}", rows=pair_rows(2)).curve("train/grad_norm") for size in (2, 5)]
    assert norms[0] == pytest.approx(norms[1]) and norms[0][0] > 0


def test_dropped_replies_and_unscaled_advantages_give_a_plain_loops_step(run, tmp_path):
    settings = ("mode.unfinished=drop", "mode.scale_advantages=false", "train.micro_tokens=1")
    result = run(*GRPO, f"model.path={saved(ending_model(), tmp_path / 'model')}", *settings)
    assert_follows(result, plain_loop(result, ending_model, scale=False, drop=True))
    first = result.lines("samples.jsonl")[: SAMPLES * PROMPTS]
    ended = [len(line["reply_ids"]) for line in first if line["finished"]]
    assert 0 < len(ended) < len(first)
    assert result.curve("train/completions/clipped_ratio")[0] == 1 - len(ended) / len(first)
    assert result.curve("train/completions/mean_terminated_length")[0] == fmean(ended)


@pytest.mark.parametrize("split", ["train.micro_tokens=30", "train.layout=padded"])
def test_the_exact_kl_is_that_of_the_two_models_whole_distributions(split, run, tmp_path):
    def other():
        return build("gpt2", vocab_size=len(TOKENIZER))

    settings = ("mode.beta=0.5", "mode.kl=exact", "sampling.temperature=0.7", split)
    result = run(*GRPO, *settings, f"model.reference={saved(other(), tmp_path / 'reference')}")
    assert_follows(result, plain_loop(result, tiny_model, other, beta=0.5, exact=True, temperature=0.7))
    assert min(result.curve("train/kl")) > 0.001


@pytest.mark.parametrize("kl", ["sampled", "exact"])
def test_under_lora_the_reference_is_the_start_and_no_second_model_loads(kl, run, monkeypatch, tmp_path):
    built, load = [], LoadedModel._load
    monkeypatch.setattr(LoadedModel, "_load", lambda *given: built.append(None) or load(*given))
    usual = (*GRPO, "mode.beta=0.5", f"mode.kl={kl}", "model.lora.rank=2", "train.lr=3e-2")
    ours = run(*usual)
    assert len(built) == 1
    apart = run(*usual, f"model.reference={saved(tiny_model(), tmp_path / 'reference')}")
    assert ours.curve("train/kl")[-1] > 1e-4
    for name in ("train/kl", "train/grad_norm"):
        assert ours.curve(name) == pytest.approx(apart.curve(name), rel=1e-4, abs=1e-7)


def test_a_head_that_cannot_be_tiled_gives_the_same_step_and_no_exact_kl(run, monkeypatch):
    monkeypatch.setattr(Scorer, "logits", property(lambda self: None, lambda self, value: None), raising=False)
    result = run(*GRPO, "mode.beta=0.5", "sampling.temperature=1.3", "train.layout=padded")
    assert_follows(result, plain_loop(result, beta=0.5, temperature=1.3))
    with pytest.raises(UserError, match=r"plain linear layers.*Leave mode\.kl out"):
        run(*GRPO, "mode.beta=0.5", "mode.kl=exact", "train.layout=padded")


def test_a_mixtures_router_loss_is_the_mean_over_the_replies(run, tmp_path):
    def mixture():
        return build("qwen3_moe")

    result = run(
        *GRPO, f"model.path={saved(mixture(), tmp_path / 'model')}", "mode.router_weight=2", "train.max_steps=1"
    )
    assert_follows(result, plain_loop(result, mixture, router=2))


def test_another_engines_tokens_are_weighted_by_capped_ratios(run, monkeypatch):
    prepare = TokenTrainer.prepare

    def as_if_from_a_server(self, step):
        self.sampling.engine = "vllm"
        for episode in step.episodes:
            episode.turns[0].logprobs = [-5.6] * len(episode.completion_ids)
        prepared = prepare(self, step)
        self.sampling.engine = "builtin"
        return prepared

    monkeypatch.setattr(TokenTrainer, "prepare", as_if_from_a_server)
    monkeypatch.setattr("pipeline.config.checks.unused_key_problems", lambda _: ())  # it refuses a cap without a server
    result = run(*GRPO, "mode.updates=2", "train.max_steps=4", "mode.importance_cap=1.05")
    assert_follows(result, plain_loop(result, updates=2, weigh=lambda old: (old + 5.6).exp().clamp(max=1.05)))
    low, high = (result.curve(f"train/sampling/importance_sampling_ratio/{name}")[0] for name in ("min", "max"))
    assert low < 1 and high == pytest.approx(1.05)


def test_a_reply_without_an_advantage_gets_a_pass_only_for_the_kl(run, monkeypatch):
    trained, forward = [], Scorer.forward

    def counting(self, batch, *others, **options):
        trained.append(len(batch.targets) if options.get("read") and torch.is_grad_enabled() else 0)
        return forward(self, batch, *others, **options)

    monkeypatch.setattr(Scorer, "forward", counting)
    usual = (*GRPO, f"reward.function={REWARDS}:constant", "train.max_steps=1")
    (line,) = run(*usual).lines()
    assert sum(trained) == 1  # a filler's, which keeps ranks in step
    assert (line["train/frac_reward_zero_std"], line["train/loss"], line["train/grad_norm"]) == (1, 0, 0)
    trained.clear()
    result = run(*usual, "mode.beta=0.1")
    assert sum(trained) == sum(len(sample["reply_ids"]) for sample in result.lines("samples.jsonl"))
    assert line["train/entropy"] == pytest.approx(result.curve("train/entropy")[0], rel=0.02)


def test_a_prompt_that_a_batch_holds_twice_makes_two_groups(run, monkeypatch):
    draw = GlobalLoader._in_batch
    monkeypatch.setattr(GlobalLoader, "_in_batch", lambda *given: draw(*given)[[0, 0]])  # as a weighted mix may
    result = run(*GRPO)
    first, second = (result.lines("samples.jsonl")[at] for at in (0, SAMPLES))
    assert first["index"] == second["index"] and first["reply_ids"] != second["reply_ids"]
    assert_follows(result, plain_loop(result))


def test_a_step_that_runs_out_of_memory_divides_its_groups_and_samples_nothing_again(run, fails):  # noqa: F811
    failed = fails(lambda tokens, scorer: torch.is_grad_enabled() and tokens > 100)
    result = run(*GRPO, "mode.beta=0.5", "mode.kl=exact", "mode.updates=2", "train.max_steps=4")
    assert failed and len(result.lines("samples.jsonl")) == 2 * SAMPLES * PROMPTS
    assert_follows(result, plain_loop(result, updates=2, beta=0.5, exact=True))


def test_an_epoch_gives_each_prompt_once_and_is_evaluated_before_during_and_after(run):
    settings = ("train.max_steps=null", "mode.updates=2", "data.eval_fraction=0.25", "train.batch_size=4")
    result = run(*GRPO, *settings, "train.eval_every=4")
    assert sorted(line["index"] for line in result.lines("samples.jsonl")[::SAMPLES]) == sorted(
        {line["index"] for line in result.lines("samples.jsonl")}
    )
    assert result.curve("train/epoch") == pytest.approx([1 / 4, 1 / 4, 2 / 4, 2 / 4, 3 / 4, 3 / 4, 1, 1])
    assert [line["step"] for line in result.lines() if "eval/kl" in line] == [0, 4, 8]
    assert result.summary["eval_before"]["kl"] == 0 != result.summary["eval"]["kl"]
    assert math.isclose(result.summary["eval"]["kl"], fmean(r["log_ratio"] for r in result.lines("replies.jsonl")))


RESTARTED = (*GRPO, "train.max_steps=7", "mode.updates=2", "train.save_every=3", "data.eval_fraction=0.25")


@pytest.mark.parametrize(
    ("number", "extra"),
    [(None, ("mode.beta=0.1",)), (signal.SIGTERM, ("mode.loss=rloo", "mode.beta=0.1", "model.lora.rank=2"))],
)
def test_going_on_within_or_after_a_batch_gives_the_same_samples_and_weights(number, extra, run, stop_at):
    stopped = stop_at(4 if number else 5, *RESTARTED, *extra, number=number)
    assert saved_steps(stopped)[-1] == ("step-4" if number else "step-3")
    again, alone = run(*RESTARTED, *extra, folder="stopped"), run(*RESTARTED, *extra)
    assert_identical(again, alone)
    assert again.lines("samples.jsonl") == alone.lines("samples.jsonl")
    assert again.summary["rewards"] == alone.summary["rewards"]


def test_a_halted_run_saves_its_last_step_and_goes_on_though_samples_are_lost(run, monkeypatch, tmp_path):
    score = Grader.score

    def halting(self, episodes, step, **options):
        if step == 2 and not options:  # an evaluation gives options
            raise Halted("The judge is away.")
        return score(self, episodes, step, **options)

    with monkeypatch.context() as patch, pytest.raises(Halted):
        patch.setattr(Grader, "score", halting)
        run(*RESTARTED, folder="halted")
    assert saved_steps(Result(tmp_path / "halted")) == ["step-2"]
    log = tmp_path / "halted" / "samples.jsonl"
    log.write_bytes(log.read_bytes()[:-5])
    again, alone = run(*RESTARTED, folder="halted"), run(*RESTARTED)
    assert_identical(again, alone)
    expected = alone.lines("samples.jsonl")
    assert again.lines("samples.jsonl") == expected[:7] + expected[8:] and "has lost" in again.summary["warnings"][0]


def test_a_signal_during_an_evaluation_saves_before_another_batch_is_sampled(run, monkeypatch, tmp_path):
    measure = SampleEvaluator.measure

    def signalled(self, models, state, metrics):
        if state.step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return measure(self, models, state, metrics)

    monkeypatch.setattr(SampleEvaluator, "measure", signalled)
    with pytest.raises(Interrupted):
        run(*RESTARTED, "train.eval_every=2", folder="stopped")
    stopped = Result(tmp_path / "stopped")
    assert saved_steps(stopped) == ["step-2"] and {line["step"] for line in stopped.lines("samples.jsonl")} == {1}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (("mode.unfinished=drop", "sampling.max_new_tokens=1"), "left out every completion"),
        ((f"reward.function={REWARDS}:not_finite",), "No completion in a batch had a reward (function: returned nan)"),
    ],
)
def test_batches_that_teach_nothing_are_warned_of_once(settings, cause, run, caplog):
    result = run(*GRPO, *settings)
    assert result.curve("train/grad_norm") == [0, 0, 0]
    assert caplog.text.count(cause) == 1 == sum(cause in warning for warning in result.summary["warnings"])


def test_equal_rewards_are_diagnosed_though_the_kl_sets_them_apart(run, tmp_path):
    reference = saved(build("llama", vocab_size=len(TOKENIZER)), tmp_path / "reference")
    settings = ("mode.loss=rloo", "mode.beta=0.1", f"model.reference={reference}")
    result = run(*GRPO, *settings, f"reward.function={REWARDS}:constant")
    assert result.curve("train/frac_reward_zero_std") == [0, 0, 0]
    assert "The rewards hardly ever differ" in [found.title for found in diagnose(StoredRun.read(result.folder))]


def test_a_users_own_samples_file_is_in_the_way_of_grpo_alone(run, tmp_path):
    (tmp_path / "mine").mkdir()
    own = write_rows(tmp_path / "mine" / "samples.jsonl", pair_rows(8))
    before = own.read_bytes()
    with pytest.raises(UserError, match=r"holds a samples\.jsonl that is not this run's"):
        run(*GRPO, folder="mine")
    assert run(f"data.path={own}", "mode=sft", folder="mine").summary["steps"] == 1 and own.read_bytes() == before


@pytest.mark.parametrize("task", ["train", "plan"])
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("mode.loss=sigmoid", "not a loss of grpo.*rloo"),
        ("mode.clip_high=0.28", "no effect with mode.updates=1"),
        ("train.batch_size=17 train.drop_last=true", "16 training examples, fewer than"),
    ],
)
def test_a_wrong_setting_is_refused_before_any_weights_load(setting, message, task, run, monkeypatch):
    monkeypatch.setattr(LoadedModel, "_load", lambda *_: pytest.fail("a model was loaded"))
    with pytest.raises(UserError, match=message):
        run(*GRPO, *setting.split(), f"task={task}")


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_take_a_plain_loops_steps_with_the_exact_kl(parallel, tmp_path, pairs):
    usual = ("model=tiny", "data=local", f"data.path={pairs}", "train.lr=1e-3", "train.precision=fp32", "run_dir=run")
    settings = ("mode.beta=0.5", "mode.kl=exact", "train.batch_size=1", f"parallel={parallel}")
    launch(tmp_path, *usual, *GRPO, *settings, ranks=2)
    assert_follows(result := Result(tmp_path / "run"), plain_loop(result, beta=0.5, exact=True))
