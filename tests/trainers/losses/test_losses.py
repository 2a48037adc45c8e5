import math

import pytest
import torch

from conf.schema import Mode
from data.batching.collators import Counts, collate_kto
from data.examples import Example, Response
from trainers.losses.objectives import Totals, make_objective
from trainers.losses.preference import PAIR_LOSSES, Scores


def scores(policy, reference, tokens):
    return Scores(*(torch.tensor(values, dtype=torch.float32) for values in (policy, reference, tokens)))


def loss_and_metrics(mode, values, examples, kl=0.0):
    objective, totals = make_objective(mode), Totals(Counts.of(examples), torch.tensor(kl))
    return objective.loss(values, examples, totals).item(), objective.metrics(values, examples, totals)


PAIR = [Example([1], [Response([1, 1]), Response([1] * 4)], [(0, 1)])]
# The log-ratios are 2 and -4: 1 and -1 a token.
PAIR_SCORES = scores([-3, -10], [-5, -6], [2, 4])


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (Mode(beta=0.5), 0.0485874),  # ln(1 + e^-3)
        (Mode(beta=0.5, label_smoothing=0.1), 0.3485874),  # 0.9 ln(1 + e^-3) + 0.1 ln(1 + e^3)
        (Mode(beta=0.1, loss="ipo"), 9.0),  # (2 - 5)^2; sums in place of means would give 1
        (Mode(beta=0.1, loss="hinge"), 0.4),  # 1 - 0.6
        (Mode(beta=0.5, loss="hinge"), 0.0),
        (Mode(beta=0.5, loss="robust", label_smoothing=0.1), -0.3264126),  # (0.9 x 0.0485874 - 0.1 x 3.0485874) / 0.8
        (Mode(beta=0.5, loss="apo_zero"), 0.3881443),  # 1 - s(1) + s(-2) = 0.2689414 + 0.1192029
        (Mode(beta=0.5, loss="apo_down"), 0.7784845),  # s(1) + 1 - s(3) = 0.7310586 + 0.0474259
        (Mode(beta=0.5, loss="sppo_hard"), 10.0),  # (2 - 1)^2 + (-4 + 1)^2
        (Mode(beta=0.5, loss="nca_pair"), 1.0333565),  # 0.3132617 + (1.3132617 + 0.1269280) / 2
        (Mode(beta=0.5, loss="bco_pair"), 0.4401897),  # ln(1 + e^-1) + ln(1 + e^-2)
        (Mode(beta=0.1, loss="discopop", tau=0.6), 0.5188721),  # 0.2689414 ln(1 + e^-0.6) + 0.7310586 e^-0.6
        (Mode(beta=0.5, loss="sigmoid_norm"), 0.3132617),  # ln(1 + e^-1)
        # Without a reference, a token has a log-probability of -1.5 on one side and -2.5 on the other.
        (Mode(beta=2, loss="simpo", gamma=1), 0.3132617),  # ln(1 + e^-(2 - 1))
        (Mode(beta=0.5, loss="orpo"), 1.6355292),  # 1.5 + 0.5 ln(1 + 0.0894255 / 0.2872169), from the two odds
        (Mode(beta=0.5, sft_weight=2), 3.0485874),  # ln(1 + e^-3) + 2 x 1.5
        (Mode(name="reward"), 0.0009115),  # ln(1 + e^-7)
    ],
)
def test_pair_losses_match_values_worked_out_by_hand(mode, expected):
    values = PAIR_SCORES if make_objective(mode).uses_reference else scores([-3, -10], [0, 0], [2, 4])
    assert loss_and_metrics(mode, values, PAIR)[0] == pytest.approx(expected, abs=1e-6)


def test_pair_metrics_match_values_worked_out_by_hand():
    assert loss_and_metrics(Mode(beta=0.5), PAIR_SCORES, PAIR)[1] == {
        "rewards/chosen": 1,
        "rewards/rejected": -2,
        "rewards/margins": 3,
        "rewards/accuracies": 1,
        "logps/chosen": -3,
        "logps/rejected": -10,
    }


def test_a_length_normalised_loss_judges_a_pair_by_its_means():
    values, totals = scores([-20, -7.5], [0, 0], [200, 50]), Totals(Counts.of(PAIR), torch.tensor(0))
    margins = [make_objective(Mode(beta=1, loss=name)).margins(values, PAIR, totals) for name in ("sigmoid", "ipo")]
    assert torch.cat(margins).tolist() == pytest.approx([-12.5, 0.05])


def test_dpo_is_a_mean_over_pairs_and_not_over_examples():
    ranked = Example([1], [Response([1])] * 3, [(0, 1), (0, 2), (1, 2)])
    values = scores([1, 0, 0, 0, 2], [0] * 5, [1] * 5)  # margins 1, 1, 0 and -2
    loss, metrics = loss_and_metrics(Mode(beta=1), values, [ranked, *PAIR])
    assert loss == pytest.approx((2 * 0.3132617 + math.log(2) + 2.1269280) / 4)
    assert metrics["rewards/accuracies"] == 2.5 / 4


def test_kto_with_class_weights_matches_a_value_worked_out_by_hand():
    examples = [Example([1], [Response([1])], label=label) for label in (True, False)]
    mode = Mode(name="kto", beta=0.5, desirable_weight=2, undesirable_weight=3)
    loss, metrics = loss_and_metrics(mode, scores([-1, -9], [-4, -6], [1, 1]), examples, kl=1.0)
    assert loss == pytest.approx((2 * 0.2689414 + 3 * 0.1192029) / 2)  # 1 - sigmoid(1), 1 - sigmoid(2)
    assert (metrics["rewards/chosen"], metrics["rewards/rejected"], metrics["kl"]) == (1.5, -1.5, 1)


def test_a_kto_example_is_right_when_its_log_ratio_is_on_its_side_of_the_kl():
    examples = [Example([1], [Response([1])], label=label) for label in (True, False, True)]
    values, mode = scores([-2.5, -3.5, -3.5], [-4, -4, -4], [1, 1, 1]), Mode(name="kto", beta=0.5)
    margins = make_objective(mode).margins(values, examples, Totals(Counts.of(examples), torch.tensor(1.0)))
    assert margins.tolist() == [0.25, 0.25, -0.25]
    assert loss_and_metrics(mode, values, examples, kl=1.0)[1]["rewards/accuracies"] == pytest.approx(2 / 3)


def test_unpaired_apo_zero_and_its_sft_term_match_a_value_worked_out_by_hand():
    examples = [Example([1], [Response([1] * size)], label=label) for size, label in ((4, True), (1, False))]
    mode = Mode(name="kto", loss="apo_zero_unpaired", beta=0.5, sft_weight=3)
    loss, metrics = loss_and_metrics(mode, scores([-2, -10], [-4, -6], [4, 1]), examples)
    assert loss == pytest.approx((0.2689414 + 0.1192029) / 2 + 3 * 2 / 4)
    assert "kl" not in metrics and not make_objective(mode).collate(examples, 8).mismatched


@pytest.mark.parametrize("loss", PAIR_LOSSES, ids=lambda loss: loss.__name__)
def test_extreme_scores_give_finite_losses_and_gradients(loss):
    policy = torch.tensor([[0.0, -3000.0, 0.0], [-3000.0, 0.0, 0.0]], requires_grad=True)
    values = loss(*(Scores(side, torch.zeros(3), torch.ones(3)) for side in policy), Mode())
    assert values.isfinite().all() and torch.autograd.grad(values.sum(), policy)[0].isfinite().all()


def test_in_a_kto_batch_of_three_no_row_keeps_its_completion_and_each_is_cut_to_fit():
    examples = [Example([at] * size, [Response([at] * (6 - size))]) for at, size in enumerate([5, 1, 3])]
    mismatched = collate_kto(examples, 6).mismatched
    assert [(row.prompt, row.responses[0].ids) for row in mismatched] == [
        ([0] * 5, [1]),
        ([1], [2, 2, 2]),
        ([2] * 3, [0]),
    ]
