"""`task=score`: the rewards of a file's own completions. It loads no policy, only its tokenizer."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from conf.schema import Config
from data.batching.batches import flatten
from data.corpus.prepare import row_reader, without_warnings
from data.episodes import Episode, ModelInput, Prompt, Trace, Turn
from data.errors import Drop, UserError
from data.images import with_own_images
from data.layouts.detection import COLUMN_HELP, known_columns
from data.layouts.tools import calls_as_text
from data.layouts.turns import reasoning_of
from data.reading.rows import Row, UnreadableCell
from data.reading.sources import DatasetSplit, open_source
from data.records import Content, Record, Turns, jsonable
from data.tokens.reasoning import THINK
from data.tokens.tokenizer import Tokenizer, tokenize
from pipeline.process.console import activity
from pipeline.rollouts.grader import Grader
from pipeline.runs.row_file import RowFile
from pipeline.runs.run import Run
from pipeline.setup.data import rendering_of
from trainers.models.vocabulary import load_vocabulary

_AT_ONCE = 256  # rows for each rank between two writes


@dataclass
class _Scored:
    row: Row
    prompt: Prompt
    record: Record  # with its completions, of which it may have none
    images: Callable[[Path], dict[str, Any]]  # copies the row's images into a run folder, and gives their cells
    why_none: str = "no completion"


def score(run: Run) -> None:
    config, vocabulary = run.config, load_vocabulary(run.config)
    grader = Grader(run, rendering_of(run, vocabulary))
    splits = {name: open_source(own, known_columns(own.columns))[0] for name, own in config.data.sources.items()}
    for name, split in splits.items():
        run.record_input(f"data.sources.{name}.rows", split.fingerprint, f"The data of data.sources.{name}")
    run.raise_if_finished()
    total, columns = _survey(run, splits)
    grader.rewards.expect_columns(columns)
    grader.pin()
    output = RowFile(run)
    rows = islice(_rows(config, splits), output.written.rows, None)
    with output.writing(total) as bar:
        while part := _next(rows, _AT_ONCE * run.ranks.size):
            groups = [_episodes(item, vocabulary.tokenizer) for item in part]
            grader.score(flatten(groups), 0)
            for split in splits.values():
                split.check_unchanged()
            output.append(list(map(partial(_line, run.folder), part, groups)), groups)
            bar(len(part))


@without_warnings()  # the survey has given them
def _next(rows: Iterator[_Scored], count: int) -> list[_Scored]:
    return list(islice(rows, count))


@activity("Reading the data")
def _survey(run: Run, splits: dict[str, DatasetSplit]) -> tuple[int, list[str]]:
    """The number of rows and the names of their columns. A malformed row stops the run here, before any is scored."""
    total, columns, lacking = 0, dict[str, None](), Counter[str]()
    for item in _rows(run.config, splits):
        total, columns = total + 1, columns | dict.fromkeys(item.prompt.columns)
        lacking[item.why_none] += not item.record.completions
    if lacking.total() == total:
        raise UserError(f"None of the {total:,} rows has a completion. For a model's, use task=generate. {COLUMN_HELP}")
    if lacking := +lacking:
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in lacking.most_common())
        run.warn(f"{lacking.total():,} of {total:,} rows get a reward of null: {reasons}.")
    return total, list(columns)


def _rows(config: Config, splits: dict[str, DatasetSplit]) -> Iterator[_Scored]:
    def read() -> Iterator[_Scored]:
        index = 0
        for name, split in splits.items():
            reader = row_reader(config.data.sources[name], config.data, "prompts")  # which keeps rows of any vote
            for row in reader.scan(split.rows()):
                try:
                    record, why_none = reader.read(row), _Scored.why_none
                except Drop as reason:
                    record, why_none = Record(""), str(reason)
                if record.whole and isinstance(record.prompt, str):  # a document
                    record = Record("", [record.prompt])
                prompt = Prompt(index, [], replace(record, completions=[], pairs=[]), reader.other_columns(row), name)
                yield _Scored(row, prompt, record, partial(reader.rewriter.exported, row), why_none)
                index += 1

    return islice(read(), config.data.max_examples)


def _episodes(item: _Scored, tokenizer: Tokenizer) -> list[Episode]:
    """As if each completion had been sampled. It ends with a stop token, unless its row's `finished` is false."""
    is_finished = item.row.values.get("finished") is not False

    def episode(completion: Content) -> Episode:
        own, completion = with_own_images(item.record.prompt, completion)
        prompt = replace(item.prompt, record=replace(item.prompt.record, prompt=own))
        texts = [completion] if isinstance(completion, str) else _texts(completion)
        writable = [text.encode(errors="replace").decode() for text in texts or [""]]
        ids = flatten(tokenize(tokenizer, writable)) + [tokenizer.eos_token_id] * is_finished
        sampled = Turn(ModelInput([]), ids, finish_reason="stop" if is_finished else "length")
        if isinstance(completion, str):
            return Episode(prompt, [sampled], completion)
        turns, tools = prompt.record.turns, prompt.record.tools
        return Episode(
            prompt, [sampled], texts[-1] if texts else "", trace=Trace(turns, turns + completion, len(turns), tools)
        )

    return list(map(episode, item.record.completions))


def _texts(completion: Turns) -> list[str]:
    """What the model wrote in each of its turns: its reasoning, its answer and its calls."""
    turns = (message for message in calls_as_text(Record(completion)).turns if message["role"] == "assistant")
    return [(THINK.around(reasoning_of(m)) if reasoning_of(m) else "") + m["content"] for m in turns]


def _line(folder: Path, item: _Scored, episodes: list[Episode]) -> dict[str, Any]:
    """The row as it is. Of several completions, `reward` is that of the one that SFT would train on."""
    row, rewards = item.row, [episode.reward for episode in episodes]
    cells = {name: None if isinstance(value, UnreadableCell) else value for name, value in row.values.items()}
    added: dict[str, Any] = {"reward": rewards[item.record.target] if rewards else None}
    if len(rewards) == 2 and item.record.scores is None and item.record.pairs:
        added |= dict(
            zip(("chosen_reward", "rejected_reward"), map(rewards.__getitem__, item.record.pairs[0]), strict=True)
        )
    elif len(rewards) > 1:
        added["rewards"] = rewards
    return jsonable({**cells, **row.with_nulls, **item.images(folder), **added})
