"""Files of samples that a restart reads back. Each line carries a checksum of its content and its place."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import xxhash
from pydantic import TypeAdapter

from data.locks import require_held
from data.tokens.tokenizer import Tokenizer
from pipeline.rollouts.episodes import Prompt, Rollout, rollout_of
from pipeline.runs.run import Run
from pipeline.runs.stored import SAMPLES
from trainers.sampling.sampler import Sample

log = logging.getLogger("preftune")

_CHECKSUM = "checksum"
_parse = TypeAdapter(Rollout).validate_python


def write_samples(run: Run, file: str, rollouts: Sequence[Rollout]) -> None:
    run.write_lines(file, _lines(rollouts))


class SampleLog:
    """samples.jsonl of `mode=grpo`, which grows by each batch. Its `size` is known on rank 0 alone."""

    def __init__(self, run: Run) -> None:
        self.run, self.path, self.size = run, run.folder / SAMPLES, 0

    def append(self, step: int, rollouts: Sequence[Rollout]) -> None:
        if self.run.ranks.main:
            require_held(self.path)
            with self.path.open("ab") as stream:
                stream.write("".join(json.dumps({"step": step} | line) + "\n" for line in _lines(rollouts)).encode())
                self.size = stream.tell()

    def go_back(self, size: int) -> None:
        """Cut the file to the size that a checkpoint knew."""
        if not self.run.ranks.main:
            return
        require_held(self.path)
        self.path.touch()
        if self.path.stat().st_size < size:
            self.run.warn(f"{self.path.name} has lost some samples of earlier steps. The training is not affected.")
            size = self.path.read_bytes().rfind(b"\n") + 1
        os.truncate(self.path, size)
        self.size = size


def _lines(rollouts: Sequence[Rollout]) -> list[dict[str, Any]]:
    return [line | {_CHECKSUM: _checksum(at, line)} for at, line in enumerate(map(Rollout.line, rollouts))]


def read_samples(run: Run, file: str, prompts: Sequence[Prompt], count: int, tokenizer: Tokenizer) -> list[Rollout]:
    """The `count` samples for each prompt that an earlier attempt stored, or none if they are not all there whole."""
    path = run.folder / file

    def read() -> list[Rollout]:
        if not path.exists():
            return []
        try:
            lines = zip(path.read_bytes().splitlines(), [p for p in prompts for _ in range(count)], strict=True)
            return [_verified(at, json.loads(line), prompt, tokenizer) for at, (line, prompt) in enumerate(lines)]
        except (ValueError, OverflowError):
            log.warning(f"{path} is damaged, so its samples are drawn again.")
            return []

    return run.ranks.on_main(read)


def _checksum(at: int, line: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([at, line]).encode())


def _verified(at: int, line: Any, prompt: Prompt, tokenizer: Tokenizer) -> Rollout:
    """A line as a sample for this prompt. Raises ValueError if it is none."""
    rollout = _parse(line)
    sample = Sample(rollout.reply_ids, rollout.finished)
    if checksum := line.pop(_CHECKSUM, None):
        whole = checksum == _checksum(at, line)
    else:  # the first release wrote none, but a reply's text vouches for its ids
        spelled = sample.text(tokenizer, prompt.ids if isinstance(prompt.record.prompt, str) else ())
        whole = line.keys() == rollout.line().keys() and rollout.reply == spelled
    if not whole or (rollout.index, rollout.prompt_ids) != (prompt.index, prompt.ids):
        raise ValueError(f"line {at + 1} is not the sample that was written")
    return replace(rollout, reply=rollout_of(prompt, sample, tokenizer).reply)  # an older text lacks the markers
