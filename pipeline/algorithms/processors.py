"""A round's scored samples as training examples. The processors choose; the sampled ids are what is trained."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from statistics import fmean
from typing import Any

from conf.schema import Config
from data.errors import Drop
from data.examples import Example, Response
from data.interfaces.processors import get_processor
from data.records import Record, pairs_by_score
from data.tokens import views
from pipeline.rollouts.episodes import Rollout


@dataclass
class Reduction:
    """The training examples made of a round's samples, and an account of the prompts that gave none."""

    examples: list[Example] = field(default_factory=list)
    lines: list[dict[str, Any]] = field(default_factory=list)  # pairs.jsonl: the same, to read
    dropped: Counter[str] = field(default_factory=Counter)  # prompts, by reason
    notes: Counter[str] = field(default_factory=Counter)

    def add_pairs(self, samples: list[Rollout], pairs: Sequence[tuple[int, int]]) -> None:
        responses = [Response(sample.reply_ids) for sample in samples]
        self.examples.append(Example(samples[0].prompt_ids, responses, list(pairs)))
        for chosen, rejected in ((samples[a], samples[b]) for a, b in pairs):
            line = {"prompt": chosen.prompt, "chosen": chosen.continuation, "chosen_reward": chosen.reward}
            self.lines.append(line | {"rejected": rejected.continuation, "rejected_reward": rejected.reward})

    def add_single(self, sample: Rollout, label: bool | None = None) -> None:
        self.examples.append(sample.example(label))
        line = {"prompt": sample.prompt, "completion": sample.continuation, "reward": sample.reward}
        self.lines.append(line if label is None else line | {"label": label})


def _for_processor(samples: list[Rollout]) -> list[dict[str, Any]]:
    """The samples as a processor takes them. Each `output` is the place of the first sample with the same ids."""
    ids = [sample.reply_ids for sample in samples]
    return [{"input": "", "output": ids.index(sample.reply_ids), "reward": sample.reward} for sample in samples]


def _require_preference(samples: list[Rollout], gap: float) -> None:
    """Drop a prompt unless its best and worst samples differ, and by more than `gap` in reward."""
    if len(samples) < 2:
        raise Drop("only one reward")
    best, worst = (pick(samples, key=lambda sample: sample.score) for pick in (max, min))
    if best.score - worst.score <= gap:
        raise Drop("rewards within mode.min_gap" if gap else "equal rewards")
    if best.reply_ids == worst.reply_ids:
        raise Drop("identical replies")


def _best_and_worst(samples: list[Rollout], config: Config, into: Reduction) -> None:
    _require_preference(samples, config.mode.min_gap)
    (pair,) = get_processor("iter_dpo")(config.mode, _for_processor(samples))
    sides = [replace(samples[pair[side]], reward=pair[f"{side}_reward"]) for side in ("chosen", "rejected")]
    into.add_pairs(sides, [(0, 1)])


def _all_pairs(samples: list[Rollout], config: Config, into: Reduction) -> None:
    _require_preference(samples, config.mode.min_gap)
    scores = [sample.score for sample in samples]
    pairs = [(a, b) for a, b in pairs_by_score(scores) if scores[a] - scores[b] > config.mode.min_gap]
    places = [str(item["output"]) for item in _for_processor(samples)]
    (record,) = views.pairs(Record("", places, pairs, scores), into.notes, config.data.max_pairs)
    into.add_pairs([samples[int(place)] for place in record.replies], record.pairs)


def _labels(samples: list[Rollout], config: Config, into: Reduction) -> None:
    threshold = config.mode.threshold
    if threshold is None:
        _require_preference(samples, 0)
        threshold = fmean(sample.score for sample in samples)
    for sample in samples:
        into.add_single(sample, sample.score > threshold)


def _best(samples: list[Rollout], config: Config, into: Reduction) -> None:
    (best,) = get_processor("rs")(config.mode, _for_processor(samples))
    if config.mode.threshold is None:
        _require_preference(samples, 0)
    elif best["reward"] <= config.mode.threshold:
        raise Drop("no reward above mode.threshold")
    into.add_single(replace(samples[best["output"]], reward=best["reward"]))


def _every_sample(samples: list[Rollout], config: Config, into: Reduction) -> None:
    for sample in samples:
        into.add_single(sample)


_REDUCERS: dict[str, Callable[[list[Rollout], Config, Reduction], None]] = {
    "iter_dpo": _best_and_worst,
    "ranked": _all_pairs,
    "labels": _labels,
    "rs": _best,
    "csft": _every_sample,
}


def reduce_samples(rollouts: Sequence[Rollout], config: Config) -> Reduction:
    """Make training examples of scored samples, as `mode.processor` says.

    Samples are grouped by their row, as two rows with one prompt may have different answers.
    Those without a reward are left out.
    """
    reduction = Reduction()
    reduction.notes["samples without a reward"] = sum(rollout.reward is None for rollout in rollouts)
    for _, group in groupby(rollouts, key=lambda rollout: rollout.index):
        try:
            if not (samples := [sample for sample in group if sample.reward is not None]):
                raise Drop("no reward")
            _REDUCERS[config.mode.processor](samples, config, reduction)
        except Drop as reason:
            reduction.dropped[str(reason)] += 1
    return reduction
