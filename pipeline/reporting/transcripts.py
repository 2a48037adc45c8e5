"""Episodes as text to read, and the best and the worst of a run's latest."""

import json
import os
from contextlib import suppress
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from data.layouts.turns import reasoning_of, turn
from data.records import Content, Message, Turns, to_json
from pipeline.runs.stored import SAMPLES, StoredRun, round_folder

if TYPE_CHECKING:
    from data.episodes import Episode

_SHOWN = 3  # at each end
_TAIL_BYTES = 8_000_000  # of a file of samples, which may hold gigabytes
_LATEST_STEPS = 5


def transcript(prompt: Content, reply: str, messages: Turns | None) -> list[tuple[str, str]]:
    """Each message's role and text. An agent's episode has `messages`, and any other a prompt and a reply."""
    if messages is None:
        messages = [*([turn("prompt", prompt)] if isinstance(prompt, str) else prompt), turn("assistant", reply)]
    return [(message["role"], _text(message)) for message in messages]


def completion_to_show(episode: "Episode") -> str:
    """An agent's includes its tool calls and their results."""
    if not episode.trace:
        return episode.text
    return "\n".join(f"{message['role']}: {_text(message)}" for message in episode.trace.completion)


def _text(message: Message) -> str:
    reasoning, calls = reasoning_of(message), [call["function"] for call in message.get("tool_calls", ())]
    lines = [reasoning and f"(thinks: {reasoning})", message["content"]]
    return "\n".join(filter(None, [*lines, *(f"calls {call['name']}({to_json(call['arguments'])})" for call in calls)]))


def best_and_worst(run: StoredRun) -> dict[str, list[dict[str, Any]]]:
    """Of the last steps' or the last round's scored episodes, or an evaluation's. Each row is shown once at an end."""
    lines = [line for line in _latest(run) if line["reward"] is not None]
    last = max((line.get("step", 0) for line in lines), default=0)
    ranked = sorted((line for line in lines if line.get("step", 0) > last - _LATEST_STEPS), key=itemgetter("reward"))
    found = {}
    for title, ordered in (("Best", ranked[::-1]), ("Worst", ranked)):
        by_row: dict[int, dict[str, Any]] = {}
        for line in ordered:
            by_row.setdefault(line["index"], line)
        found[title] = [
            line | {"transcript": transcript(line["prompt"], line["reply"], line.get("messages"))}
            for line in list(by_row.values())[:_SHOWN]
        ]
    return found if ranked else {}


def _latest(run: StoredRun) -> list[dict[str, Any]]:
    name, lines = f"{round_folder(run.rounds[-1].round)}/{SAMPLES}" if run.rounds else SAMPLES, []
    if (run.rounds or run.config.writes_samples) and (run.folder / name).exists():
        with (run.folder / name).open("rb") as stream:
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - _TAIL_BYTES))
            for line in stream:
                with suppress(ValueError):  # the first is cut, and a killed run may have cut the last
                    lines.append(json.loads(line))
    return [line for line in lines if isinstance(line, dict) and "reward" in line]
