import asyncio

from conf.schema import Sampling
from data.episodes import ModelInput
from trainers.sampling import completions
from trainers.sampling.client import INITIAL_VERSION, Choice
from trainers.sampling.sampler import SampleRequest


class SlowClient:
    """Echoes a prompt each time that it is asked whether it sleeps, so time is counted in polls."""

    patience, polls = 0.003, 0

    def __init__(self):
        self.allowed = asyncio.Semaphore(0)

    async def complete(self, body):
        await self.allowed.acquire()
        return [Choice(index=0, token_ids=body["prompt"], finish_reason="length")]

    async def is_asleep(self):
        self.polls += 1
        self.allowed.release()
        await asyncio.sleep(0)
        return False


def test_a_queued_turn_waits_while_others_finish_and_one_watchdog_polls_for_all(monkeypatch):
    monkeypatch.setattr(completions, "_POLL_SECONDS", 0.001)
    served = completions.Completions(client := SlowClient(), vocabulary_size=10, max_tokens=0)

    async def sample(token):
        request = SampleRequest(ModelInput([token]), 1, [0])
        body = completions.request_body("model", request, Sampling(max_new_tokens=1), [], False)
        ((turn,),) = await served.sample([body], INITIAL_VERSION, None)
        return turn.ids

    async def sample_all():
        return await asyncio.gather(*map(sample, range(10))), len(asyncio.all_tasks())

    assert asyncio.run(sample_all()) == ([[token] for token in range(10)], 1)
    assert client.polls == 10
