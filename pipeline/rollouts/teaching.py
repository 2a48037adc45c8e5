"""The episodes that a student learns from, as its own samples or as the rows' completions, and their teacher."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from data.batching.loader import read_column
from data.corpus.corpus import Corpus
from data.episodes import Episode, Prompt, turns_of
from data.errors import UserError, excerpt
from data.examples import Example
from data.tokens.completion_text import completion_text
from data.tokens.endings import stop_token_ids
from data.tokens.teacher_context import ContextFormat
from pipeline.runs.run import Run
from pipeline.setup.models import Models
from pipeline.setup.run_data import RunData
from pipeline.setup.schedule import lengths_of
from pipeline.setup.teacher import load_teacher, release_teacher
from trainers.models.context import usable_context
from trainers.models.roles import policy_files, teacher_files
from trainers.scoring.teacher import Teacher

Row = dict[str, Any]  # of a corpus
Groups = list[list[Episode]]


class Teaching:
    """Making it refuses rows that the teacher cannot read. It loads no weights until `teacher` is called."""

    def __init__(self, run: Run, data: RunData) -> None:
        self.run, self.tokenizer, column = run, data.vocabulary.tokenizer, run.config.teacher.context
        self.context = ContextFormat(self.tokenizer, data.vocabulary.stops, column) if column else None
        self._teacher: Teacher | None = None
        self._stops = set(stop_token_ids(self.tokenizer, data.vocabulary.stops))
        self._check_rows([corpus for corpus in (data.train, data.held_out) if len(corpus)])

    def teacher(self, models: Models) -> Teacher:
        self._teacher = self._teacher or load_teacher(self.run, models, self.context)
        return self._teacher

    def release(self) -> None:
        release_teacher(self._teacher)
        self._teacher = None

    def prompt_of(self, row: Row) -> Prompt:
        prompt = Prompt.from_row(row)
        return replace(prompt, teacher_context=self.context.ids_of(prompt.columns)) if self.context else prompt

    def groups(
        self, rows: Sequence[Row], first: int, sample: Callable[[list[Prompt]], Callable[[], Groups]]
    ) -> Callable[[], Groups]:
        """Begin each row's episodes. `mode.on_policy` of the rows, evenly spaced from row `first` on, are sampled."""
        share, prompts = self.run.config.mode.on_policy, list(map(self.prompt_of, rows))
        counts = [math.floor(round(share * at, 9)) for at in range(first, first + len(rows) + 1)]
        places = [at for at in range(len(rows)) if counts[at + 1] > counts[at]]
        wait = sample([prompts[at] for at in places]) if places else list

        def finish() -> Groups:
            sampled = dict(zip(places, wait(), strict=True))
            return [sampled.get(at) or [self._given(prompts[at], rows[at])] for at in range(len(rows))]

        return finish

    def _given(self, prompt: Prompt, row: Row) -> Episode:
        example = Example.from_row(row)
        turns = turns_of(
            example.prompt,
            example.responses[0],
            is_cut=example.truncated and self._stops.isdisjoint(example.responses[0].ids[-2:]),
        )
        return Episode(prompt, turns, completion_text(turns[-1], prompt.record.prompt, self.tokenizer))

    def _check_rows(self, corpora: list[Corpus]) -> None:
        config, longest, added = self.run.config, 0, 0
        for corpus in corpora:
            lengths, contexts = lengths_of(corpus.table), list(self._context_lengths(corpus))
            sampled = config.data.max_length if config.agent else config.sampling.max_new_tokens
            own = lengths.prompts + lengths.longest.clip(min=sampled * (config.mode.on_policy > 0))
            longest = max(longest, int((own.clip(max=config.data.max_length) + (contexts or 0)).max()))
            added = max(added, *contexts, 0)
        if self.context and corpora and not added:
            columns = sorted({name for corpus in corpora for name in corpus.other_columns()})
            raise UserError(
                f"No row has text in teacher.context={config.teacher.context}. "
                f"Name one of the other columns: {excerpt(columns, 200)}."
            )
        if (limit := self._limit()) and longest > limit:
            remedy = f"Set data.max_length={limit - added}, or shorten" if limit > 2 * added else "Shorten"
            raise UserError(
                f"The teacher reads {limit:,} tokens, and an example takes up to {longest:,}"
                f"{' with teacher.context' * bool(added)}. {remedy} the longest rows."
            )

    def _context_lengths(self, corpus: Corpus) -> Iterator[int]:
        for stored in read_column(corpus.table, "context") if self.context else ():
            assert self.context
            yield len(self.context.ids_of(json.loads(stored.as_py())["columns"]))

    def _limit(self) -> int | None:
        """A server samples one token after what it reads."""
        config = self.run.config
        if server := self.run.teacher_server:
            return server.served.max_model_len and server.served.max_model_len - 1
        return usable_context((teacher_files(config) or policy_files(config)).config())
