"""Runs episodes on a model that follows a script."""

from contextlib import closing, nullcontext
from datetime import date

from conf.schema import Agent, Config, Data, Sampling
from data.episodes import Prompt
from data.records import Record, to_json
from data.tokens.dialogue import DialogueFormat
from trainers.agents.driver import Driver
from trainers.agents.session import Batch, Session
from trainers.models.tiny import tiny_tokenizer
from trainers.runtime.plugins import functions_given, given_name
from trainers.sampling.turn_decoding import WholeTurns
from trainers.sampling.turn_queue import QueuedTurns

TOKENIZER = tiny_tokenizer()


def call(name, **arguments):
    return "Tool call: " + to_json({"name": name, "arguments": arguments})


def play(
    *scripts,
    tools=(),
    environment=None,
    function=None,
    columns=None,
    max_length=4000,
    as_group=False,
    tokenizer=TOKENIZER,
    **settings,
):
    """An episode for each script, whose turns it writes in order. Its prompt is its number."""
    given = {given_name("tools", tool.__name__): tool for tool in tools}
    agent = Agent(list(given), **settings)
    if environment:
        agent.environment = given_name("environment", "given")
        given[agent.environment] = environment
    if function:
        agent.function = given_name("agent", "given")
        given[agent.function] = function
    config = Config(agent=agent, data=Data(max_length=max_length), sampling=Sampling(max_new_tokens=300))
    left = list(map(iter, scripts))

    class Scripted(WholeTurns):
        def step(self):
            for episode, turn in self.waiting:
                for token in [*TOKENIZER.encode(next(left[episode]), add_special_tokens=False), TOKENIZER.eos_token_id]:
                    turn.append(token, -1.0, [TOKENIZER.eos_token_id])
            return super().step()

    service = QueuedTurns(len(scripts), nullcontext(Scripted(lambda turns: None)))
    batch = Batch(config, DialogueFormat(tokenizer, config.data, [], date.today()), service)
    rows = [Prompt(at, [], Record(str(at)), own) for at, own in enumerate(columns or [{}] * len(scripts))]
    sessions = [Session(batch, at, rows[0 if as_group else at], [0]) for at in range(len(scripts))]
    with functions_given(given), closing(Driver(agent)) as driver:
        driver.start(sessions)(None)
    return [session.episode for session in sessions]


def results(episode):
    return [message["content"] for message in episode.trace.completion if message["role"] == "tool"]
