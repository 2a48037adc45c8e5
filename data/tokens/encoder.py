"""Turns records into examples: token ids that fit the length limit."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date

from conf.schema import Data
from data.errors import Drop, Filtered, UserError
from data.examples import Example, Response
from data.images import digests_in
from data.layouts.turns import is_question, is_trained
from data.records import Record
from data.tokens.drafts import Draft, Drafter, PathText
from data.tokens.tokenizer import (
    Tokenizer,
    adds_bos,
    shared_length,
    tokenize,
    tokenize_continuations,
    with_processor_bos,
)
from data.tokens.truncation import cut_head, cut_prompt, cut_responses, first_turns, windows, without_equal_pairs


class Encoder:
    """Renders, tokenizes and truncates records.

    `keep` is the side of an overlong prompt that is kept. `reserve` leaves room for a completion that is yet to be
    sampled. `stops` are the model's own stop tokens, and `today` is the date that a template may print.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        config: Data,
        keep: str = "end",
        reserve: int = 0,
        stops: Sequence[int] = (),
        today: date | None = None,
    ) -> None:
        if tokenizer.eos_token_id is None:
            raise UserError("The tokenizer has no EOS token to end a completion with. Set data.template=chatml.")
        self.tokenizer, self.config, self.keep, self.reserve = tokenizer, config, keep, max(reserve, 1)
        self.stops, self.today = stops, today or date.today()
        self.drafter = Drafter(tokenizer, config, stops, self.today)
        self.bos: list[int] = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []
        self.eos: int = tokenizer.eos_token_id

    @property
    def key(self) -> list[object]:
        """Every setting besides the tokenizer that affects the tokens, for a cache key."""
        config, template = self.config, self.drafter.template
        lengths = [config.max_length, config.min_prompt_length, config.overlong, self.keep]
        text = [config.chat, config.control_tokens, config.reasoning, config.template_options, config.processor_options]
        return [*lengths, *text, list(self.stops), template and template.today]

    def draft(self, record: Record, notes: Counter[str]) -> list[Draft]:
        return self.drafter.draft(record, notes)

    def encode(self, drafts: list[Draft]) -> list[Example]:
        """Tokenize drafts in one batch. The examples are not yet truncated to `data.max_length`."""
        all_paths = [(draft.chat, path) for draft in drafts for paths in draft.responses for path in paths]

        def completions(chat: bool) -> list[str]:
            return [text for kind, path in all_paths if kind == chat for text, _ in path.pieces]

        prompts = tokenize(self.tokenizer, [draft.prompt for draft in drafts])
        contexts = iter(tokenize(self.tokenizer, [path.context for _, path in all_paths if path.context]))
        plain = iter(tokenize(self.tokenizer, completions(chat=False)))
        rendered = iter(tokenize_continuations(self.tokenizer, completions(chat=True)))
        examples = []
        for draft, prompt in zip(drafts, prompts, strict=True):
            prompt, ids = self._with_bos(draft, prompt), rendered if draft.chat else plain
            responses = []
            for paths in draft.responses:
                *branches, last = (self._path(draft, path, prompt, ids, contexts) for path in paths)
                last.branches = branches
                responses.append(last)
            if not prompt and responses:  # a document without BOS: nothing predicts its first token
                prompt, responses = responses[0].ids[:1], [Response(responses[0].ids[1:])]
            examples.append(Example(prompt, responses, list(draft.record.pairs), draft.record.label))
        return examples

    def fit_all(self, draft: Draft, example: Example, notes: Counter[str] | None = None) -> list[Example]:
        """Like `fit`, but a long document gives several windows, and a later turn that does not fit gives none."""
        if self.config.overlong == "auto" and not self.fits(example):
            if draft.is_document:
                return windows(example, self.bos, self.config.max_length)
            if draft.follows:
                example = first_turns(example, self.config.max_length)
                return [replace(example, truncated=True)] if self.fits(example) else []
        return [self.fit(draft, example, notes)]

    def fits(self, example: Example) -> bool:
        return len(example.prompt) + max(example.longest_response, self.reserve) <= self.config.max_length

    def fit(self, draft: Draft, example: Example, notes: Counter[str] | None = None) -> Example:
        """Truncate an example to `data.max_length`, and drop the pairs whose completions have the same tokens."""
        if not example.prompt:
            raise Drop("empty prompt")
        if self.fits(example):
            fitted = without_equal_pairs(example, "identical replies in tokens")
        else:
            fitted = without_equal_pairs(self._cut(draft, example), "identical replies once cut")
        if notes is not None and len(fitted.pairs) < len(example.pairs):
            notes["pairs left out of a list for having the same tokens"] += len(example.pairs) - len(fitted.pairs)
        return fitted

    def _with_bos(self, draft: Draft, ids: list[int]) -> list[int]:
        return with_processor_bos(self.tokenizer, ids, draft.record) if draft.chat else self.bos + ids

    def _path(
        self, draft: Draft, path: PathText, prompt: list[int], ids: Iterator[list[int]], contexts: Iterator[list[int]]
    ) -> Response:
        """One path of a response, from the next `ids` for its pieces and the next of `contexts` if it has one."""
        parts, back = [(next(ids), trained) for _, trained in path.pieces], 0
        if not draft.chat:
            parts[-1] = [*parts[-1][0], self.eos], parts[-1][1]
        if path.context:
            context = self._with_bos(draft, next(contexts))
            shared = shared_length(prompt, context)
            parts, back = [(context[shared:], False), *parts], len(prompt) - shared
        if len(parts) == 1 and parts[0][1]:
            return Response(parts[0][0])
        mask = [trained for tokens, trained in parts for _ in tokens]
        return Response([token for tokens, _ in parts for token in tokens], mask, back)

    def _cut(self, draft: Draft, example: Example) -> Example:
        if self.config.overlong == "drop":
            raise Filtered("longer than data.max_length")
        record, is_auto = draft.record, self.config.overlong == "auto"
        if not isinstance(record.prompt, str):
            if (
                is_auto and len(record.completions) == 1 and record.label is None
            ):  # SFT can drop whole turns from the end
                example = first_turns(example, self.config.max_length)
                if self.fits(example):
                    return replace(example, truncated=True)
                (completion,) = record.completions
                first = next(at for at, message in enumerate(completion) if is_trained(message))
                draft = replace(draft, record=replace(record, completions=[completion[: first + 1]], whole=False))
            draft, example = self._drop_oldest_turns(draft, example)
        longest = max(example.longest_response, self.reserve)
        length = max(self.config.max_length - longest, self._floor)  # the prompt is truncated first, down to the floor
        if len(example.prompt) > length:
            prompt, (head, tail) = example.prompt, self._frame(draft, example)
            if is_auto and not isinstance(record.prompt, str) and record.prompt[0]["role"] == "system":
                prompt, head = cut_head(prompt, length, head, tail)
            # The question may come before or after a long context, so both ends are kept.
            keep = "both" if is_auto and self.keep == "end" else self.keep
            example = replace(example, prompt=cut_prompt(prompt, length, keep, head, tail))
        if len(example.prompt) + self.reserve > self.config.max_length:
            raise Drop("the prompt fills data.max_length")
        example = cut_responses(example, self.config.max_length)
        if not all(response.trained for response in example.responses):
            raise Drop("no trained token is left once cut")
        return replace(example, truncated=True)

    @property
    def _floor(self) -> int:
        """The length below which a prompt is not truncated. It is lowered as needed to leave `reserve` tokens free."""
        return min(self.config.min_prompt_length, self.config.max_length - self.reserve)

    def _drop_oldest_turns(self, draft: Draft, example: Example) -> tuple[Draft, Example]:
        """Drop as few of the oldest exchanges as necessary. The system turn, the last question and images stay."""
        record = draft.record
        turns = record.turns + (record.completions[0] if record.whole and record.completions else [])
        system = turns[:1] if turns[0]["role"] == "system" else []
        starts = [at for at, message in enumerate(turns) if is_question(message) and at > len(system)]
        starts = [at for at in starts if at <= next((n for n, m in enumerate(turns) if digests_in([m])), at)]
        tried = {0: (draft, example)}

        def without(count: int) -> tuple[Draft, Example]:
            if count not in tried:
                rest = system + turns[starts[count - 1] :]
                shorter = replace(record, prompt=rest)
                if len(turns) > len(record.prompt):
                    first = next(at for at, message in enumerate(rest) if is_trained(message))
                    shorter = replace(record, prompt=rest[:first], completions=[rest[first:]])
                drafted = self.drafter.render(shorter, draft.chat, Counter())[-1]
                tried[count] = drafted, self.encode([drafted])[0]
            return tried[count]

        def enough(count: int) -> bool:
            shorter = without(count)[1]
            at_floor = len(turns) == len(record.prompt) and len(shorter.prompt) <= self._floor
            return at_floor or self.fits(shorter)

        return without(bisect_left(range(len(starts)), True, key=enough))

    def _frame(self, draft: Draft, example: Example) -> tuple[int, int]:
        """How many tokens at each end of a prompt must survive truncation: its markers, and every branching point."""
        if isinstance(draft.record.prompt, str):
            return len(self.bos), 0
        prompt, (before, after) = example.prompt, tokenize(self.tokenizer, self.drafter.frame(draft))
        back = max((path.back for path in example.paths), default=0)
        head = min(shared_length(self._with_bos(draft, before), prompt), len(prompt) - back)
        return head, max(shared_length(after[::-1], prompt[head:][::-1]), back)
