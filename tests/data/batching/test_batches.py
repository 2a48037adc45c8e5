from hypothesis import given
from hypothesis import strategies as st

from data.batching.batches import batch_tokens, make_batch, packed_batch, plan_micro_batches
from data.examples import Example, Response
from tests.trainers.scoring.test_scoring import any_examples


def test_a_packed_batch_holds_each_beginning_once_and_no_token_that_predicts_nothing():
    completions = [Response([1, 2, 3]), Response([1, 5, 6, 9], [True, True, True, False]), Response([3])]
    examples = [Example([7, 8], completions), Example([9], [Response([4])])]
    batch = packed_batch(examples)
    assert batch.input_ids.tolist() == [[7, 8, 1, 2, 5, 9]]
    assert batch.position_ids.tolist() == [[0, 1, 2, 3, 3, 0]]
    assert batch.predictors.tolist() == [1, 2, 3, 1, 2, 4, 1, 5]
    assert batch.targets.tolist() == [1, 2, 3, 1, 5, 6, 3, 4]
    whole = packed_batch(examples, whole=True)
    assert whole.input_ids[0, whole.ends].tolist() == [3, 9, 3, 4]


def test_a_short_example_joins_the_first_micro_batch_with_room():
    examples = [Example([1] * (size - 1), [Response([1])]) for size in (7, 6, 4, 3)]
    assert plan_micro_batches(examples, True, 10) == [[[0, 3], [1, 2]]]


@given(any_examples(), st.booleans(), st.integers(1, 80), st.integers(1, 4))
def test_micro_batches_hold_each_example_once_and_keep_to_the_budget(batch, packed, budget, ranks):
    plans = plan_micro_batches(batch, packed, budget, ranks)
    assert sorted(at for plan in plans for micro in plan for at in micro) == list(range(len(batch)))
    for micro in (micro for plan in plans for micro in plan):
        assert len(micro) == 1 or make_batch([batch[at] for at in micro], packed).input_ids.numel() <= budget
    costs = [batch_tokens([example], packed) for example in batch]
    loads = [sum(costs[at] for micro in plan for at in micro) for plan in plans]
    assert max(loads) - min(loads) <= max(costs)
