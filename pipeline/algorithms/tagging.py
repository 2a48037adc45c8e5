"""Conditional SFT: writing a reward into a prompt."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from conf.schema import Config
from data.corpus.rendering import Rendering
from data.episodes import Episode, Prompt
from data.images import MARK
from data.records import Record
from data.reward_tags import standardized, with_reward


class Tagger:
    """Tags a prompt's text or its last turn. A prompt that is then too long loses its own words, never the tag."""

    def __init__(self, config: Config, rendering: Rendering) -> None:
        self.mode, self.sources = config.mode, config.data.sources
        rendering = rendering.with_settings(overlong="truncate", control_tokens="keep")
        self.encoders = {keep: rendering.encoder(keep, config.sampling.max_new_tokens) for keep in ("start", "end")}
        self._follows_the_text = self._tagged("\0", 0.0).startswith("\0")  # this also refuses a wrong template

    def tag_with_rewards(self, prompts: Sequence[Prompt], episodes: Sequence[Episode]) -> tuple[list[Episode], float]:
        """The scored episodes with each one's reward written into its untagged prompt, and the highest written."""
        by_index, tagged = {prompt.index: prompt for prompt in prompts}, list(episodes)
        scored = [at for at, episode in enumerate(episodes) if episode.reward is not None]
        rewards = [episodes[at].score for at in scored]
        rewards = standardized(rewards) if self.mode.normalize_reward else rewards
        for at, reward in zip(scored, rewards, strict=True):
            tagged[at] = episodes[at].for_prompt(self.tag(by_index[episodes[at].row.index], reward))
        return tagged, max(rewards)

    def tag(self, prompt: Prompt, reward: float) -> Prompt:
        keep, said = self.sources[prompt.source].keep, _said(prompt.record)

        def without(characters: int) -> Record:
            rest = said[: len(said) - characters] if keep == "start" else said[characters:]
            return _saying(prompt.record, self._tagged(rest, reward))

        record = without(0)
        may_lose_tag = (keep == "start" or not self._follows_the_text) and not MARK.search(said)
        if may_lose_tag and not self._stays_whole(record):
            record = without(bisect_left(range(len(said)), True, key=lambda count: self._stays_whole(without(count))))
        return replace(prompt, ids=self._ids(record, keep), record=record)

    def _tagged(self, text: str, reward: float) -> str:
        return with_reward(self.mode.reward_template, text, reward)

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
