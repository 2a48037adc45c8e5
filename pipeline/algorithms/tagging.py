"""Conditional SFT: writing a reward into a prompt."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from conf.schema import Config
from data.corpus.rendering import Rendering
from data.interfaces.processors import get_processor
from data.records import Record
from pipeline.rollouts.episodes import Prompt


class Tagger:
    """Tags a prompt's text or its last turn. A prompt that is then too long loses its own words, never the tag."""

    def __init__(self, config: Config, rendering: Rendering) -> None:
        self.mode, self.sources = config.mode, config.data.sources
        rendering = rendering.with_settings(overlong="truncate", control_tokens="keep")
        self.encoders = {keep: rendering.encoder(keep, config.sampling.max_new_tokens) for keep in ("start", "end")}
        self._follows_the_text = self._tagged("\0", 0.0).startswith("\0")  # this also refuses a wrong template

    def stated(self, rewards: Sequence[float]) -> list[float]:
        """A round's rewards as its tags give them: standardised, with `mode.normalize_reward`."""
        samples = [{"input": "", "output": "", "reward": reward} for reward in rewards]
        return [row["reward"] for row in get_processor("csft")(self.mode, samples)]

    def tag(self, prompt: Prompt, reward: float) -> Prompt:
        keep, said = self.sources[prompt.source].keep, _said(prompt.record)

        def without(characters: int) -> Record:
            rest = said[: len(said) - characters] if keep == "start" else said[characters:]
            return _saying(prompt.record, self._tagged(rest, reward))

        record = without(0)
        if (keep == "start" or not self._follows_the_text) and not self._stays_whole(record):
            record = without(bisect_left(range(len(said)), True, key=lambda count: self._stays_whole(without(count))))
        return replace(prompt, ids=self._ids(record, keep), record=record)

    def _tagged(self, text: str, reward: float) -> str:
        sample = {"input": text, "output": "", "reward": reward}
        return get_processor("csft")(replace(self.mode, normalize_reward=False), [sample])[0]["input"]

    def _ids(self, record: Record, keep: str) -> list[int]:
        encoder = self.encoders[keep]
        (draft,) = encoder.draft(record, Counter())
        return encoder.fit(draft, encoder.encode([draft])[0]).prompt

    def _stays_whole(self, record: Record) -> bool:
        """Whether the length rule leaves the last turn uncut, as it does if the side that it keeps does not matter."""
        return self._ids(record, "start") == self._ids(record, "end")


def _said(record: Record) -> str:
    return record.prompt if isinstance(record.prompt, str) else record.prompt[-1]["content"]


def _saying(record: Record, text: str) -> Record:
    old = record.prompt
    return replace(record, prompt=text if isinstance(old, str) else [*old[:-1], old[-1] | {"content": text}])
