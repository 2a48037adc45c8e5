"""Every loss through a whole run on the tiny model: against TRL's trainers, and a user's own."""

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from trl.experimental import cpo, orpo

from data.errors import UserError
from tests.support import pair_rows, plain_log_prob
from trainers.models import tiny
from trainers.models.files import ModelFiles
from trainers.training import loop

ROWS = pair_rows(4)
LABELLED = [
    {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
    for row, side in zip(ROWS, ["chosen", "rejected", "rejected", "rejected"], strict=True)
]
PLAIN = ["sigmoid", "hinge", "ipo", "apo_zero", "apo_down", "sppo_hard", "nca_pair", "bco_pair", "sigmoid_norm"]


def new_model(shift=0.0):
    model, generator = tiny.tiny_model(AutoModelForCausalLM, tiny.tiny_config()), torch.Generator().manual_seed(2)
    for weight in model.parameters():
        weight.data += shift * torch.randn(weight.shape, generator=generator)
    return model


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Not the policy, so that the log-ratios are of either sign and not 0."""
    new_model(0.01).save_pretrained(folder := tmp_path_factory.mktemp("reference"))
    tiny.tiny_tokenizer().save_pretrained(folder)
    return folder


def flat_gradient(weights):
    return torch.cat([weight.grad.flatten().cpu() for weight in weights])


@pytest.fixture
def ours(run, monkeypatch):
    """The first step's loss and gradient, with each example in a micro-batch of its own."""
    found, norm = [], loop.gradient_norm
    monkeypatch.setattr(
        loop, "gradient_norm", lambda model: found.append(flat_gradient(model.parameters())) or norm(model)
    )

    def step(*overrides, rows=ROWS):
        result = run("train.batch_size=4", "train.micro_tokens=1", "mode.beta=0.3", *overrides, rows=rows)
        return result.curve()[0], found[-1], result.summary, result.lines()[0]

    return step


def theirs(kind, home, folder, rows=ROWS, ref_model=None, model=None, **options):
    usual = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    usual |= {} if kind == "Reward" else {"beta": 0.3}
    config = getattr(home, f"{kind}Config")(str(folder), per_device_train_batch_size=4, **usual, **options)
    trainer = getattr(home, f"{kind}Trainer")(
        model=(model := model or new_model()),
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny.tiny_tokenizer(),
        **({"ref_model": AutoModelForCausalLM.from_pretrained(ref_model)} if ref_model else {}),
    )
    loss = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    return loss.item(), flat_gradient(model.parameters())


def assert_same(one, other):
    assert one[0] == pytest.approx(other[0], rel=1e-4)
    assert (one[1] - other[1]).norm() < 1e-4 * other[1].norm()


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        *((f"mode.loss={name}", {"loss_type": [name]}) for name in PLAIN),
        ("mode.loss=robust mode.label_smoothing=0.2", {"loss_type": ["robust"], "label_smoothing": 0.2}),
        ("mode.loss=discopop mode.tau=0.2", {"loss_type": ["discopop"], "discopop_tau": 0.2}),
        ("mode.loss=hinge mode.sft_weight=0.7", {"loss_type": ["hinge", "sft"], "loss_weights": [1, 0.7]}),
    ],
)
def test_a_pair_loss_has_trls_value_and_gradient(overrides, options, ours, reference, tmp_path):
    expected = theirs("DPO", trl, tmp_path, ref_model=reference, **options)
    assert_same(ours(f"model.reference={reference}", *overrides.split()), expected)


def test_simpo_has_trls_value_and_gradient_and_scores_no_reference(ours, tmp_path):
    found = ours("mode.loss=simpo", "mode.gamma=0.8", "mode.label_smoothing=0.1")
    options = {"loss_type": "simpo", "cpo_alpha": 0, "simpo_gamma": 0.8, "label_smoothing": 0.1}
    assert_same(found, theirs("CPO", cpo, tmp_path, **options))
    assert found[2]["reference"] == {"scored": 0, "cached": 0} and not list(tmp_path.rglob("*.scores"))


def test_orpo_has_trls_value_and_gradient_but_for_the_prompts_in_its_sft_term(ours, tmp_path):
    loss, gradient, summary, _ = ours("mode.loss=orpo")
    model, tokenizer = new_model(), tiny.tiny_tokenizer()
    prompts = [tokenizer(row["prompt"]).input_ids for row in ROWS]
    completions = [[*tokenizer(row["chosen"]).input_ids[1:], tokenizer.eos_token_id] for row in ROWS]

    def sft_term(pairs):
        return -sum(plain_log_prob(model, *pair) for pair in pairs) / sum(len(trained) for _, trained in pairs)

    split = list(zip(prompts, completions, strict=True))
    difference = sft_term([(prompt[:1], prompt[1:] + completion) for prompt, completion in split]) - sft_term(split)
    difference.backward()
    assert_same(
        (loss + difference.item(), gradient + flat_gradient(model.parameters())), theirs("ORPO", orpo, tmp_path)
    )
    assert summary["reference"]["scored"] == 0


def test_unpaired_apo_zero_with_balanced_classes_has_trls_value_and_gradient(ours, reference, tmp_path):
    found = ours(
        "mode=kto", "mode.loss=apo_zero_unpaired", "mode.balance=true", f"model.reference={reference}", rows=LABELLED
    )
    options = {"loss_type": "apo_zero_unpaired", "desirable_weight": 3.0}
    assert_same(found, theirs("KTO", trl, tmp_path, LABELLED, reference, **options))
    assert found[2]["labels"] == {"desirable": 1, "undesirable": 3, "desirable_weight": 3, "undesirable_weight": 1}


def test_kto_has_trls_value_and_gradient(ours, reference, tmp_path):
    rows = LABELLED[:2]  # two, so that both pair the same rows for the KL, however they shuffle
    found = ours(
        "mode=kto", "train.batch_size=2", "mode.undesirable_weight=2", f"model.reference={reference}", rows=rows
    )
    assert_same(found, theirs("KTO", trl, tmp_path, rows, reference, undesirable_weight=2.0))
    assert found[3]["train/kl"] > 0


def test_the_reward_loss_has_trls_value_and_gradient(ours, tmp_path):
    (config := tiny.tiny_config()).num_labels = 1
    (model := tiny.tiny_model(AutoModelForSequenceClassification, config)).save_pretrained(tmp_path / "start")
    tiny.tiny_tokenizer().save_pretrained(tmp_path / "start")
    found = ours("mode=reward", "mode.beta=0.1", f"model.path={tmp_path / 'start'}")
    assert_same(found, theirs("Reward", trl, tmp_path, model=model))


OWN = """
from torch.nn.functional import logsigmoid

def margin(chosen, rejected, mode):
    return -logsigmoid(mode.beta * (chosen.log_ratio - rejected.log_ratio) - mode.options["margin"])

def likelihood(chosen, rejected, mode):
    assert not chosen.reference.any()
    return -chosen.log_ratio

likelihood.reference_free = True

def labelled(scores, desirable, kl, mode):
    return scores.log_ratio + desirable

def averaged(chosen, rejected, mode):
    return chosen.policy.mean()

def centred(chosen, rejected, mode):
    return chosen.policy - chosen.policy.mean()

def detached(chosen, rejected, mode):
    return chosen.reference
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return lambda name: f"mode.loss={tmp_path / 'own.py'}:{name}"


def test_a_users_own_loss_is_trained_with(run, own):
    assert run(own("margin"), "+mode.options.margin=1").curve()[0] == pytest.approx(1.3132617)  # ln(1 + e)
    assert run("mode=kto", "mode.balance=false", own("labelled"), "train.batch_size=4", rows=LABELLED).curve() == [
        pytest.approx(0.25, abs=1e-4)
    ]
    free = run(own("likelihood"))
    assert free.curve() == pytest.approx([-value for value in free.curve("train/logps/chosen")])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "has no function absent"),
        ("margin", "fails with KeyError"),
        ("labelled", r"must take \(chosen, rejected, mode\)"),
        ("averaged", "does not give 3 values"),
        ("centred", "mixes the pairs"),
        ("detached", "no gradient"),
    ],
)
def test_a_users_loss_that_cannot_be_right_is_refused_before_weights_load(name, message, run, own, monkeypatch):
    monkeypatch.setattr(ModelFiles, "weights", lambda *_, **__: pytest.fail("weights were loaded"))
    with pytest.raises(UserError, match=message):
        run(own(name))
