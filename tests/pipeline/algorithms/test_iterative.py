import math
from statistics import fmean

import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from data.errors import UserError
from pipeline.evaluation.metrics import wilson_interval
from tests.conf.test_sampling_keys import greedy
from tests.support import REWARDS, Result, pair_rows, plain_log_prob
from tests.tiny import TOKENIZER, log_prob, tiny_model
from trainers.training.sequence_trainer import SequenceTrainer

SMALL = ("mode=iterative", "mode.rounds=2", "mode.prompts=4", "sampling.max_new_tokens=8", "train.batch_size=4")


def reward(name="letters"):
    return "reward=function", f"reward.function={REWARDS}:{name}"


@pytest.fixture
def trained(monkeypatch):
    """The examples of each step."""
    step, steps = SequenceTrainer.queue, []
    monkeypatch.setattr(
        SequenceTrainer, "queue", lambda self, batch, lr: steps.append(batch.step.examples) or step(self, batch, lr)
    )
    return steps


def groups(result, number=1):
    samples = result.lines(f"rounds/{number}/samples.jsonl")
    return [samples[at : at + 4] for at in range(0, len(samples), 4)]


def ranking(group):
    return [sample["reply_ids"] for sample in sorted(group, key=lambda sample: -sample["reward"])]


@pytest.mark.parametrize("processor", ["iter_dpo", "ranked", "rs", "labels"])
def test_a_processor_trains_on_the_sampled_ids_that_it_chose(run, trained, processor):
    result = run(*SMALL, *reward(), f"mode.processor={processor}")
    expected = []
    for group in groups(result):
        prompt, ranked, mean = group[0]["prompt_ids"], ranking(group), fmean(s["reward"] for s in group)
        expected += {
            "iter_dpo": [(prompt, ranked[0], ranked[-1])],
            "ranked": [(prompt, better, worse) for at, better in enumerate(ranked) for worse in ranked[at + 1 :]],
            "rs": [(prompt, ranked[0], None)],
            "labels": [(prompt, sample["reply_ids"], sample["reward"] > mean) for sample in group],
        }[processor]
    seen = []
    for example in (example for step in trained[: result.summary["rounds"][1]["steps"]] for example in step):
        ids = [response.ids for response in example.responses]
        seen += [(example.prompt, ids[a], ids[b]) for a, b in example.pairs] or [
            (example.prompt, ids[0], example.label)
        ]
    assert sorted(seen) == sorted(expected)
    assert len(result.lines("rounds/1/pairs.jsonl")) == len(expected)
    # Random bytes do not survive decoding, so training on text rendered again would have failed above.
    samples = result.lines("rounds/1/samples.jsonl")
    assert any(TOKENIZER(s["reply"], add_special_tokens=False).input_ids != s["reply_ids"] for s in samples)
    assert [line["step"] for line in result.lines()] == list(range(1, len(trained) + 1))


def test_conditional_sft_trains_tagged_prompts_and_then_asks_for_the_best_reward(run, trained):
    result = run(*SMALL, *reward(), "mode.processor=csft", "train.batch_size=16")
    first = result.lines("rounds/1/samples.jsonl")
    expected = [(f"<|begin|>{s['prompt']} <rm_score>: {s['reward']:.2f} ", s["reply_ids"]) for s in first]
    assert sorted((TOKENIZER.decode(e.prompt), e.responses[0].ids) for e in trained[0]) == sorted(expected)
    best = f"? <rm_score>: {max(sample['reward'] for sample in first):.2f} "
    assert all(TOKENIZER.decode(s["prompt_ids"]).endswith(best) for s in result.lines("rounds/2/samples.jsonl"))
    assert all(TOKENIZER.decode(example.prompt).count("rm_score") == 1 for example in trained[1])


def test_conditional_sfts_kl_is_from_the_reference_after_the_untagged_prompt(run, pairs):
    held_out = (f"data.eval_path={pairs}", "data.max_eval_examples=1", "data.take=first", "sampling.temperature=0")
    result = run(*SMALL, *reward("constant"), "mode.processor=csft", "mode.rounds=1", "train.lr=0", *held_out)
    plain = pair_rows(1)[0]["prompt"]
    drawn = greedy(tagged := f"{plain} <rm_score>: 1.00 ", 8)
    ours, theirs = (plain_log_prob(tiny_model(), TOKENIZER(text).input_ids, drawn).item() for text in (tagged, plain))
    assert abs(ours - theirs) > 0.01
    assert result.summary["eval"]["kl"] == pytest.approx(ours - theirs, abs=1e-4)


def test_the_reference_is_the_start_or_the_last_round(run):
    start, previous = (run(*SMALL, *reward(), f"mode.reference={which}") for which in ("start", "previous"))
    assert previous.curve() == pytest.approx([math.log(2)] * 2, abs=1e-5)
    after_one = AutoModelForCausalLM.from_pretrained(run(*SMALL, *reward(), "mode.rounds=1").folder / "model")
    best = [(group[0]["prompt_ids"], ranking(group)[0]) for group in groups(start, 2)]
    ratios = [(plain_log_prob(after_one, *ids) - plain_log_prob(tiny_model(), *ids)).item() for ids in best]
    assert start.curve("train/rewards/chosen")[1] == pytest.approx(0.1 * fmean(ratios), abs=1e-5)
    assert abs(fmean(ratios)) > 1e-3


def test_mastered_prompts_leave_later_rounds(run):
    rows = [{"prompt": f"Task {at}:", "easy": at < 3} for at in range(8)]
    settings = ("mode.mastered=5", "mode.prompts=8", "mode.rounds=3")
    result = run(*SMALL, *reward("easy_rows_score_high"), *settings, rows=rows)
    asked = [sorted(group[0]["index"] for group in groups(result, number)) for number in (1, 2, 3)]
    assert asked == [list(range(8)), [3, 4, 5, 6, 7], [3, 4, 5, 6, 7]]
    ended = run(*SMALL, *reward("constant"), *settings, "mode.mastered=0.5", rows=rows).summary
    assert (ended["status"], len(ended["rounds"])) == ("finished", 2)


def test_a_prompt_is_mastered_only_when_all_its_samples_are_above_the_mark(run):
    rows = [{"prompt": "Q", "listed": listed} for listed in ([6, 7, 8], [5, 7, 8], [0, 1, 9])]
    listed = ("reward=function", "reward.function=tests.conf.test_mode_keys:as_listed", "mode.samples=3")
    result = run(*SMALL, *listed, "mode.mastered=5", rows=rows)
    assert {sample["index"] for sample in result.lines("rounds/2/samples.jsonl")} == {1, 2}


def test_plain_text_gives_its_first_tokens(run):
    rows = [{"text": f"{at} is how this long document begins."} for at in range(12)]
    result = run(*SMALL, *reward(), "mode.prompts=12", "sampling.max_first_tokens=5", rows=rows)
    prompts = {(group[0]["index"], group[0]["prompt"]) for group in groups(result)}
    assert all(rows[index]["text"].startswith(prompt) for index, prompt in prompts)
    assert len(lengths := {len(prompt) for _, prompt in prompts}) > 1
    assert lengths <= {2, 3, 4, 5}


def test_rewards_are_weighted_summed_and_penalised(run):
    settings = ("reward.terms.function.weight=2", "reward.length_penalty=0.01", "reward.unfinished_penalty=3")
    result = run(
        *SMALL, *reward(), "reward=[function,brevity]", *settings, "mode.rounds=1", "sampling.max_new_tokens=150"
    )
    samples = result.lines("rounds/1/samples.jsonl")
    assert {sample["finished"] for sample in samples} == {True, False}
    for sample in samples:
        assert (sample["reply_ids"][-1] == TOKENIZER.eos_token_id) == sample["finished"]
        terms = 2 * (sum(map(ord, sample["reply"])) % 997 / 997) + sample["terms"]["brevity"]
        assert sample["reward"] == pytest.approx(terms - 0.01 * len(sample["reply_ids"]) - 3 * (not sample["finished"]))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("constant", "Round 1 has no usable pair.*4 with equal rewards"),
        ("raises", r"raised ZeroDivisionError \(.*rewards.py, line \d+\)"),
        ("too_few", "returned 1 values for 16 completions"),
        ("not_finite", "returned nan"),
        ("not_numbers", "one number for each completion"),
    ],
)
def test_a_reward_that_fails_stops_with_the_cause_and_keeps_the_samples(run, tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        run(*SMALL, *reward(name), folder="failed")
    assert len(Result(tmp_path / "failed").lines("rounds/1/samples.jsonl")) == 16


def test_a_reward_that_takes_a_missing_column_is_refused_before_weights_load(run, monkeypatch):
    monkeypatch.setattr("pipeline.setup.models.load_model", lambda *_: pytest.fail("weights were loaded"))
    with pytest.raises(UserError, match="has no 'easy'"):
        run(*SMALL, *reward("easy_rows_score_high"))


def test_a_reward_model_trained_here_learns_and_then_serves_as_the_reward(run, pairs):
    result = run("mode=reward", f"data.eval_path={pairs}", "train.epochs=8")
    assert result.summary["eval"]["rewards/accuracies"] == 1
    folder = result.folder / "model"
    model = AutoModelForSequenceClassification.from_pretrained(folder)

    def plain(prompt, reply):
        return model(**TOKENIZER(prompt + reply + TOKENIZER.eos_token, return_tensors="pt")).logits.item()

    margins = [plain(row["prompt"], row["chosen"]) - plain(row["prompt"], row["rejected"]) for row in pair_rows(16)]
    assert result.summary["eval"]["loss"] == pytest.approx(fmean(math.log1p(math.exp(-m)) for m in margins), rel=1e-4)
    again = run("task=eval", "mode=reward", f"model.path={folder}", f"data.eval_path={pairs}")
    assert again.summary["eval"] == pytest.approx(result.summary["eval"], rel=1e-4)
    for sample in run(*SMALL, "reward=model", f"reward.path={folder}").lines("rounds/2/samples.jsonl"):
        assert sample["reward"] == pytest.approx(plain(sample["prompt"], sample["reply"]), abs=1e-4)


def test_the_bundled_data_and_reward_need_no_setting_and_every_round_is_evaluated(run):
    summary = run("data=demo", "mode=iterative", "mode.rounds=2", "data.max_eval_examples=4").summary
    assert [entry["round"] for entry in summary["rounds"]] == [0, 1, 2]
    wanted = {"loss", "rewards/accuracies", "reward", "kl", "length", "win_rate", "win_rate_low", "win_rate_high"}
    assert all(entry["eval"].keys() >= wanted for entry in summary["rounds"])
    assert (summary["rounds"][0]["eval"]["kl"], summary["rounds"][0]["eval"]["win_rate"]) == (0, 0.5)


def test_eval_measures_any_model_against_a_reference(run, pairs, monkeypatch):
    folder = run("train.epochs=3").folder / "model"
    policy, reference, drawn = AutoModelForCausalLM.from_pretrained(folder), tiny_model(), []
    monkeypatch.setattr("pipeline.evaluation.sampled.write_samples", lambda run, file, rollouts: drawn.append(rollouts))
    models = (f"model.path={folder}", "model.reference=tiny", "data.path=null", f"data.eval_path={pairs}")
    result = run("task=eval", *models, *reward(), "sampling.max_new_tokens=8")
    theirs, ours = drawn[0], drawn[-1]

    def ratio(row, side):
        return (log_prob(policy, row["prompt"], row[side]) - log_prob(reference, row["prompt"], row[side])).item()

    margins = [0.1 * (ratio(row, "chosen") - ratio(row, "rejected")) for row in pair_rows(16)]
    sampled = [(sample.prompt_ids, sample.completion_ids) for sample in ours]
    expected = {
        "loss": fmean(math.log1p(math.exp(-margin)) for margin in margins),
        "rewards/accuracies": fmean(margin > 0 for margin in margins),
        "reward": fmean(sum(map(ord, sample.text)) % 997 / 997 for sample in ours),
        "kl": fmean((plain_log_prob(policy, *ids) - plain_log_prob(reference, *ids)).item() for ids in sampled),
        "length": fmean(len(ids) for _, ids in sampled),
        "win_rate": fmean(a.reward > b.reward for a, b in zip(ours, theirs, strict=True)),
    }
    assert {name: result.summary["eval"][name] for name in expected} == pytest.approx(expected, abs=1e-4)
    side_by_side = [(line["reference"], line["policy"]) for line in result.lines("replies.jsonl")]
    assert side_by_side == [(b.text, a.text) for a, b in zip(ours, theirs, strict=True)]
    assert not (result.folder / "model").exists()


def test_eval_without_held_out_rows_is_refused(run):
    with pytest.raises(UserError, match=r"no held-out examples\. .*data\.eval_path"):
        run("task=eval", "data.max_eval_examples=0")


def test_the_win_rates_interval_matches_a_value_worked_out_by_hand():
    assert wilson_interval(0.8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)


def test_a_mended_reward_scores_the_kept_samples_and_the_references_again(run, pairs, monkeypatch, tmp_path):
    settings = (*SMALL, *reward("mended"), f"data.eval_path={pairs}", "data.max_eval_examples=4")
    monkeypatch.setenv("REWARD_SCALE", "0")
    with pytest.raises(UserError, match="no usable pair"):
        run(*settings, folder="mended")
    monkeypatch.setenv("REWARD_SCALE", "100")
    assert run(*settings, folder="mended").lines() == run(*settings).lines()


@pytest.mark.parametrize("threshold", ["null", "1"])
def test_rejection_sampling_does_not_imitate_the_best_of_bad_samples(run, threshold):
    with pytest.raises(UserError, match="no usable pair or example"):
        run(*SMALL, *reward("constant"), "mode.processor=rs", f"mode.threshold={threshold}")


def test_a_reward_model_reads_prompts_as_it_was_trained_to(run):
    folder = run("mode=reward", "data.chat=true").folder / "model"
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    sample = run(*SMALL, "reward=model", f"reward.path={folder}").lines("rounds/1/samples.jsonl")[0]
    text = f"<|user|>{sample['prompt']}<|end|><|assistant|>{sample['reply']}<|end|>"
    assert sample["reward"] == pytest.approx(model(**TOKENIZER(text, return_tensors="pt")).logits.item(), abs=1e-4)


def test_a_prompt_leaves_room_for_its_sample(run):
    rows = [{"prompt": f"{at} " + "long " * 30} for at in range(4)]
    result = run(*SMALL, *reward(), "data.max_length=64", "sampling.max_new_tokens=48", "mode.rounds=1", rows=rows)
    assert {len(sample["prompt_ids"]) for sample in result.lines("rounds/1/samples.jsonl")} == {16}


def test_eval_takes_a_base_model_that_lacks_the_templates_tokens_as_the_reference(run, pairs):
    folder = run("mode=sft", "data.chat=true", "data.template=chatml", "train.lr=0").folder / "model"
    models = (f"model.path={folder}", "model.reference=tiny", f"data.eval_path={pairs}", "data.chat=true")
    result = run("task=eval", "mode=dpo", *models, "train.show_replies=2", "sampling.max_new_tokens=4")
    assert result.summary["eval"]["rewards/chosen"] == pytest.approx(0, abs=1e-5)
    assert [line["policy"] == line["reference"] for line in result.lines("replies.jsonl")] == [True, True]


def test_a_last_step_that_breaks_the_model_does_not_end_as_finished(run, pairs):
    with pytest.raises(UserError, match="not finite"):
        run("train.lr=1e30", "train.max_steps=1", f"data.eval_path={pairs}")
