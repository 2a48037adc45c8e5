"""Files of episodes that a restart reads back. Each line has a checksum of its content and its position."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import xxhash

from data.episodes import Episode, ModelInput, Prompt, Trace, Turn
from data.images import has_images, images_in, with_images
from data.locks import require_held
from data.records import jsonable
from data.tokens.completion_text import Reasoning
from data.tokens.tokenizer import Tokenizer
from pipeline.rollouts.rollouts import episode_of
from pipeline.runs import migrate
from pipeline.runs.run import Run
from pipeline.runs.stored import SAMPLES

log = logging.getLogger("preftune")

_TRACE_FIELDS = [item.name for item in fields(Trace) if item.name != "holder"]


class SampleLog:
    """The samples.jsonl that grows with each batch. Its `size` is known on rank 0 alone."""

    def __init__(self, run: Run) -> None:
        self.run, self.path, self.size = run, run.folder / SAMPLES, 0

    def append(self, step: int, episodes: Sequence[Episode]) -> None:
        if self.run.ranks.main:
            require_held(self.path)
            with self.path.open("ab") as stream:
                stream.write("".join(json.dumps({"step": step} | line) + "\n" for line in _lines(episodes)).encode())
                self.size = stream.tell()

    def truncate(self, size: int) -> None:
        """Roll the file back to the size that a checkpoint recorded."""
        if not self.run.ranks.main:
            return
        require_held(self.path)
        self.path.touch()
        if self.path.stat().st_size < size:
            self.run.warn(f"{self.path.name} has lost some samples of earlier steps. The training is not affected.")
            size = self.path.read_bytes().rfind(b"\n") + 1
        os.truncate(self.path, size)
        self.size = size


def write_samples(run: Run, file: str, episodes: Sequence[Episode]) -> None:
    run.write_lines(file, _lines(episodes))


def read_samples(run: Run, file: str, prompts: Sequence[Prompt], count: int, tokenizer: Tokenizer) -> list[Episode]:
    """The `count` episodes for each prompt that an earlier attempt stored, or none if any is missing or damaged."""
    path = run.folder / file

    def read() -> list[Episode]:
        if not path.exists():
            return []
        try:
            lines = zip(path.read_bytes().splitlines(), [p for p in prompts for _ in range(count)], strict=True)
            return [_episode(at, json.loads(line), prompt, tokenizer) for at, (line, prompt) in enumerate(lines)]
        except (ValueError, OverflowError, LookupError, TypeError):
            log.warning(f"{path} is damaged, so its completions are sampled again.")
            return []

    return run.ranks.on_main(read)


def unless_outdated(run: Run, stored: list[Episode]) -> list[Episode]:
    """An environment's or an agent's rewards come with its episodes, so only new episodes can show a fix."""
    needs_fix = run.has_edited_code or all(episode.reward is None for episode in stored)
    return [] if run.config.agent.reads_rows and needs_fix else stored


def _lines(episodes: Sequence[Episode]) -> list[dict[str, Any]]:
    return [line | {"checksum": _checksum(at, line)} for at, line in enumerate(map(_line, episodes))]


def _line(episode: Episode) -> dict[str, Any]:
    line = {
        "index": episode.row.index,
        "prompt": jsonable(episode.prompt),
        "reply": episode.text,
        "prompt_ids": episode.prompt_ids,
        "reply_ids": episode.completion_ids,
        "finished": episode.finished,
        "reward": episode.reward,
        "terms": episode.terms,
    } | ({"extra": episode.extra} if episode.extra else {})
    if not episode.trace:
        return line
    trace = jsonable({name: getattr(episode.trace, name) for name in _TRACE_FIELDS})
    return line | {"turns": list(map(_turn_line, episode.turns))} | trace


def _turn_line(turn: Turn) -> dict[str, Any]:
    line = {"prompt_ids": turn.input.ids, "reply_ids": turn.ids, "finish_reason": turn.finish_reason}
    return line | ({"images": images_in(turn.input.ids)} if has_images(turn.input.ids) else {})


def _turn(line: dict[str, Any]) -> Turn:
    prompt = with_images(line["prompt_ids"], line.get("images", ()))
    return Turn(ModelInput(prompt), line["reply_ids"], [], line["finish_reason"])


def _checksum(at: int, line: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([at, line]).encode())


def _episode(at: int, line: Any, row: Prompt, tokenizer: Tokenizer) -> Episode:
    """Raises one of the errors that `read_samples` catches if the line is not the one written for this row."""
    turn = Turn(ModelInput(row.ids), line["reply_ids"], finish_reason="stop" if line["finished"] else "length")
    if checksum := line.pop("checksum", None):
        is_intact = checksum == _checksum(at, line)
    else:
        text = Reasoning().decode(turn, tokenizer, after_input=isinstance(row.record.prompt, str))
        is_intact = migrate.is_intact_sample(line, text)
    has_prompt = "turns" in line or line["prompt_ids"] == list(map(int, row.ids))
    if not (is_intact and has_prompt) or line["index"] != row.index:
        raise ValueError(f"line {at + 1} is not the sample that was written")
    if "turns" in line:
        turns = list(map(_turn, line["turns"]))
        episode = Episode(row, turns, line["reply"], trace=Trace(**{name: line[name] for name in _TRACE_FIELDS}))
    else:
        episode = episode_of(row, turn, tokenizer)
    return replace(episode, reward=line["reward"], terms=line["terms"], extra=line.get("extra", {}))
