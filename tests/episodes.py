"""Episodes made by hand."""

from data.episodes import Episode, ModelInput, Prompt, Turn
from data.records import Record


def turn_of(ids, finished=True, prompt_ids=(0,), logprobs=()):
    return Turn(ModelInput(list(prompt_ids)), list(ids), list(logprobs), "stop" if finished else "length")


def episode(text="", prompt="", *, index=0, ids=(0,), prompt_ids=(0,), logprobs=(), columns=None, **scored):
    record = prompt if isinstance(prompt, Record) else Record(prompt)
    row = Prompt(index, list(prompt_ids), record, columns or {})
    return Episode(row, [turn_of(ids, True, prompt_ids, logprobs)], text, **scored)
