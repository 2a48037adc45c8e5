import pytest
import torch

from data.batching.batches import packed_batch
from data.episodes import Episode, Prompt
from data.records import Record
from tests.episodes import turn_of
from tests.support import plain_log_prob
from tests.tiny import tiny_model
from trainers.scoring.scorer import Scorer


@torch.no_grad()
def test_each_turn_is_scored_after_the_input_that_the_sampler_saw():
    # The second input extends the first turn. The third has rewritten the history, and part of the prompt.
    calls = [([5, 6, 7], [8, 9]), ([5, 6, 7, 8, 9, 10], [11]), ([5, 12, 13], [14, 15])]
    episode = Episode(Prompt(0, [5, 6, 7], Record("")), [turn_of(ids, prompt_ids=seen) for seen, ids in calls])
    expected = sum(plain_log_prob(tiny_model(), seen, ids) for seen, ids in calls)
    example = episode.to_example()
    assert example.responses[0].trained == len(episode.completion_ids) == 5
    (scorer := Scorer(tiny_model())).set_packed(True)
    assert scorer(packed_batch([example])).item() == pytest.approx(expected.item(), abs=1e-4)
