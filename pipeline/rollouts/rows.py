"""An episode as the prompt and the completion of a row to train on."""

from data.episodes import Episode
from data.records import Content
from data.tokens.completion_text import Reasoning


def row_prompt(episode: Episode) -> Content:
    return episode.trace.messages[: episode.trace.start] if episode.trace else episode.prompt


def row_completion(episode: Episode, reasoning: Reasoning) -> Content:
    """An agent's messages end with its last turn, since nothing is trained after that."""
    if trace := episode.trace:
        turns = [at for at, message in enumerate(trace.completion) if message["role"] == "assistant"]
        return trace.completion[: max(turns, default=-1) + 1]
    return reasoning.continuation(episode.prompt, episode.text)
