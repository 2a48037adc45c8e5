"""`mode.processor`: how a round's scored episodes become training examples. The sampled ids are what is trained."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from statistics import fmean
from typing import Any

from conf.schema import Config
from data.episodes import Episode, group_example
from data.errors import Drop
from data.examples import Example
from data.records import Record, pairs_by_score
from data.tokens import views
from data.tokens.completion_text import Reasoning
from pipeline.rollouts.rows import row_completion, row_prompt

_by_score = attrgetter("score")


@dataclass
class RoundExamples:
    reasoning: Reasoning = field(default_factory=Reasoning)  # the policy's markers
    examples: list[Example] = field(default_factory=list)
    lines: list[dict[str, Any]] = field(default_factory=list)  # the same as text, for pairs.jsonl
    dropped: Counter[str] = field(default_factory=Counter)  # prompts that gave no example, by reason
    notes: Counter[str] = field(default_factory=Counter)

    def add_pairs(self, group: list[Episode], pairs: Sequence[tuple[int, int]]) -> None:
        self.examples.append(group_example(group, pairs))
        for chosen, rejected in ((group[a], group[b]) for a, b in pairs):
            line = _prompt(chosen)
            for side, episode in (("chosen", chosen), ("rejected", rejected)):
                line |= {side: row_completion(episode, self.reasoning), f"{side}_reward": episode.reward}
            self.lines.append(line)

    def add_single(self, episode: Episode, label: bool | None = None) -> None:
        self.examples.append(episode.to_example(label))
        line = _prompt(episode) | {"completion": row_completion(episode, self.reasoning), "reward": episode.reward}
        self.lines.append(line if label is None else line | {"label": label})


def _prompt(episode: Episode) -> dict[str, Any]:
    return {"prompt": row_prompt(episode)} | ({"tools": episode.trace.tools} if episode.trace else {})


def _best_and_worst_of(group: list[Episode], gap: float) -> list[Episode]:
    """Drops the prompt unless the two differ, and by more than `gap` in reward."""
    if len(group) < 2:
        raise Drop("only one reward")
    best, worst = max(group, key=_by_score), min(group, key=_by_score)
    if best.score - worst.score <= gap:
        raise Drop("rewards within mode.min_gap" if gap else "equal rewards")
    if best.completion_ids == worst.completion_ids:
        raise Drop("identical replies")
    return [best, worst]


def _best_and_worst(group: list[Episode], config: Config, into: RoundExamples) -> None:
    into.add_pairs(_best_and_worst_of(group, config.mode.min_gap), [(0, 1)])


def _all_pairs(group: list[Episode], config: Config, into: RoundExamples) -> None:
    _best_and_worst_of(group, config.mode.min_gap)
    scores, ids = [episode.score for episode in group], [episode.completion_ids for episode in group]
    pairs = [(a, b) for a, b in pairs_by_score(scores) if scores[a] - scores[b] > config.mode.min_gap]
    # Each completion is named by its first occurrence, so that the view merges identical ones.
    names = [str(ids.index(own)) for own in ids]
    (record,) = views.pairs(Record("", names, pairs, scores), into.notes, config.data.max_pairs)
    into.add_pairs([group[int(name)] for name in record.completions], record.pairs)


def _labels(group: list[Episode], config: Config, into: RoundExamples) -> None:
    threshold = config.mode.threshold
    if threshold is None:
        _best_and_worst_of(group, 0)
        threshold = fmean(episode.score for episode in group)
    for episode in group:
        into.add_single(episode, episode.score > threshold)


def _best(group: list[Episode], config: Config, into: RoundExamples) -> None:
    best = max(group, key=_by_score)
    if config.mode.threshold is None:
        _best_and_worst_of(group, 0)
    elif best.score <= config.mode.threshold:
        raise Drop("no reward above mode.threshold")
    into.add_single(best)


def _every_sample(group: list[Episode], config: Config, into: RoundExamples) -> None:
    for episode in group:
        into.add_single(episode)


_PROCESSORS: dict[str, Callable[[list[Episode], Config, RoundExamples], None]] = {
    "iter_dpo": _best_and_worst,
    "ranked": _all_pairs,
    "labels": _labels,
    "rs": _best,
    "csft": _every_sample,
}


def make_examples(episodes: Sequence[Episode], config: Config, reasoning: Reasoning) -> RoundExamples:
    """Episodes are grouped by row, since two rows with one prompt may have different answers."""
    made = RoundExamples(reasoning)
    made.notes["samples without a reward"] = sum(episode.reward is None for episode in episodes)
    for _, group in groupby(episodes, key=lambda episode: episode.row.index):
        try:
            if not (scored := [episode for episode in group if episode.reward is not None and episode.turns]):
                raise Drop("no reward")
            _PROCESSORS[config.mode.processor](scored, config, made)
        except Drop as reason:
            made.dropped[str(reason)] += 1
    return made
