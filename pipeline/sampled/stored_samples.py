"""Files of samples that a restart reads back. Each line carries a checksum of its content and its place."""

import json
import logging
from collections.abc import Sequence
from typing import Any

import xxhash
from pydantic import TypeAdapter

from data.tokens.tokenizer import Tokenizer
from pipeline.runs.run import Run
from pipeline.sampled.rollouts import Prompt, Rollout, rollout_of
from trainers.sampling.sampler import Sample

log = logging.getLogger("preftune")

_CHECKSUM = "checksum"
_parse = TypeAdapter(Rollout).validate_python


def write_samples(run: Run, file: str, rollouts: Sequence[Rollout]) -> None:
    lines = map(Rollout.line, rollouts)
    run.write_lines(file, [line | {_CHECKSUM: _checksum(at, line)} for at, line in enumerate(lines)])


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
    if checksum := line.pop(_CHECKSUM, None):
        whole = checksum == _checksum(at, line)
    else:  # the first release wrote none, but a reply's text vouches for its ids
        spelled = rollout_of(prompt, Sample(rollout.reply_ids, rollout.finished), tokenizer).reply
        whole = line.keys() == rollout.line().keys() and rollout.reply == spelled
    if not whole or (rollout.index, rollout.prompt_ids) != (prompt.index, prompt.ids):
        raise ValueError(f"line {at + 1} is not the sample that was written")
    return rollout
