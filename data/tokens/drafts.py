"""Renders records to text: as plain text, as a transcript or through the chat template."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property

from conf.schema import Data
from data.errors import Drop, Filtered, UserError
from data.images import MARK, OWN_IMAGES, UNEVEN, mark_of, replace_marks
from data.layouts.prompts import contains_all
from data.layouts.tools import calls_as_text, tools_as_text, uses_tools, without_unknown_null_arguments
from data.layouts.turns import ASSISTANT, as_messages, is_trained, merge_record, reasoning_of, transcript, turn
from data.records import Message, Record, Turns, to_json
from data.tokens.chat import LOST_REASONING, Chain, Piece, masked_pieces
from data.tokens.chat_selector import ChatSelector
from data.tokens.clipping import Clipper
from data.tokens.images import image_format
from data.tokens.reasoning import THINK
from data.tokens.rendered import RenderedPrompts
from data.tokens.template import ANSWER, RESERVED
from data.tokens.tokenizer import Tokenizer, adds_bos
from data.tokens.views import NOTHING_TRAINED

TEMPLATE, TRANSCRIPT, TEXT = "template", "transcript", "text"  # the prompt formats
_TEXT_KEYS = {"role", "content", "name"}
_JOINING_SPACE = re.compile(r"\A (?=\S)")  # separates a completion from a plain prompt, but not in a turn


class NeedsTemplate(UserError):
    """The data are messages, and the tokenizer has no chat template."""


class NeedsProcessorTemplate(NeedsTemplate):
    """The data have images, and only the processor has a template that places them."""


@dataclass
class PathText:
    """The text of one path of a response."""

    pieces: list[Piece]
    context: str | None = None  # all text before the pieces, if it differs from the prompt


@dataclass
class Draft:
    """An example as text: a record that is rendered, but not yet tokenized."""

    record: Record
    prompt: str
    responses: list[list[PathText]]  # the paths of each response; the last path holds the last turn
    chat: bool
    given: Record | None = None  # the plain-text record that `record` was made from, which rewards get
    follows: bool = False  # the prompt consists of earlier turns, which other drafts train

    @property
    def form(self) -> str:
        if self.chat:
            return TEMPLATE
        is_text = isinstance(self.record.prompt, str) and not self.prompt.rstrip(" ").endswith(ASSISTANT)
        return TEXT if is_text else TRANSCRIPT

    @property
    def is_document(self) -> bool:
        return self.record.whole and self.record.prompt == ""

    @property
    def characters(self) -> int:
        texts = (text for paths in self.responses for path in paths for text, _ in path.pieces)
        return len(self.prompt) + sum(map(len, texts))


class Drafter:
    """Renders records to drafts. See `Encoder` for `stops` and `today`."""

    def __init__(self, tokenizer: Tokenizer, config: Data, stops: Sequence[int], today: date | None) -> None:
        if reserved := sorted(RESERVED.intersection(config.template_options)):
            raise UserError(f"data.template_options.{reserved[0]} is not a variable that can be set. Remove it.")
        self.tokenizer, self.config = tokenizer, config
        self.chats = ChatSelector(tokenizer, stops, today, config.reasoning == "keep")
        self.template = self.chats.template if tokenizer.chat_template else None
        self.clipper = Clipper(tokenizer, config.max_length)
        self._bos = tokenizer.bos_token if adds_bos(tokenizer) else ""
        self._eos = tokenizer.eos_token

    def draft_as_chat(self, record: Record, notes: Counter[str]) -> list[Draft]:
        """Render a record, treating a plain prompt as a user turn unless it has already been through a template."""
        prompt, completions = record.prompt, record.completions
        if self.template is None or self.config.chat is False or (record.whole and isinstance(prompt, str)):
            return self.draft(record, notes)
        if not isinstance(prompt, str):
            questions = [message["content"] for message in record.messages if message["role"] == "user"]
            # In a longer conversation, another model's markers are only a quotation by the user.
            if not any(map(self._rendered.is_turn if len(questions) == 1 else self._rendered.is_own, questions)):
                return self.draft(record, notes)
            prompt, completions = _unwrapped(record)
        elif not self._rendered.is_any(prompt):
            prompt = prompt.removeprefix(self._bos)
            completions = [_JOINING_SPACE.sub("", completion.removesuffix(self._eos)) for completion in completions]
        text = replace(record, prompt=prompt, completions=completions, adaptable=True, whole=False)
        drafts = self.draft(text, notes)
        if isinstance(record.prompt, str) and not record.adaptable and self.config.chat == "auto":
            drafts[0].given = replace(text, options=drafts[0].record.options)
        return drafts

    def draft(self, record: Record, notes: Counter[str]) -> list[Draft]:
        """Render a record. A conversation gives several drafts if the template rewrites earlier turns."""
        is_text = isinstance(record.prompt, str)
        chat = self.config.chat
        if chat == "auto":
            chat = self.template is not None if record.adaptable else not is_text
        if is_text and (not chat or record.whole):
            return [self._plain(record)]
        if chat and self.template is None:
            raise NeedsTemplate("The data are messages, but the tokenizer has no chat template.")
        if isinstance(record.prompt, str) and record.adaptable and self._rendered.is_any(record.prompt):
            return [self._as_rendered(record) if self._rendered.is_own(record.prompt) else self._plain(record)]
        record = self._with_options(as_messages(record), notes) if chat else as_messages(record)
        if uses_tools(record):
            record = without_unknown_null_arguments(record)
            calls = [message.get("tool_calls") for message in record.messages]
            self._check_text([to_json([record.tools, calls])])
            if not chat:
                record = tools_as_text(calls_as_text(record))
        record = merge_record(record)
        self._check_text([text for message in record.messages for text in _texts(message)])
        if (last := record.turns[-1])["role"] == "assistant" and (len(record.prompt) == 1 or "tool_calls" in last):
            raise Drop("the prompt ends with an assistant turn")
        if any(turns[0]["role"] != "assistant" or turns[-1]["role"] != "assistant" for turns in record.completions):
            raise Drop("the reply is not an assistant turn")
        if not all(any(map(is_trained, completion)) for completion in record.completions):
            raise Filtered(NOTHING_TRAINED)
        for digest in (digest for turns in record.completions for digest in turns[0].get(OWN_IMAGES, ())):
            self._check_text([mark_of(digest)])
        drafts = self.render(record, bool(chat), notes)
        if len(drafts) > 1:
            notes["conversations split by turn, as the template rewrites earlier turns"] += 1
        return drafts

    def render(self, record: Record, chat: bool, notes: Counter[str]) -> list[Draft]:
        """The drafts of a record of messages that has passed the checks of `draft`."""
        drafts = self._render(record, chat, notes)
        for completion, paths in zip(record.completions, drafts[0].responses, strict=False):
            for path in paths if OWN_IMAGES in completion[0] else ():
                path.context = replace_marks(path.context or drafts[0].prompt, map(mark_of, completion[0][OWN_IMAGES]))
        return drafts

    def _render(self, record: Record, chat: bool, notes: Counter[str]) -> list[Draft]:
        turns, tools = record.turns, record.tools
        if not chat:
            responses = [[PathText(self._transcript(completion, notes))] for completion in record.completions]
            return [Draft(record, self.clipper.both_ends(_transcript_prompt(turns)), responses, chat=False)]
        renderer = self.chats.of(record)
        prompt = renderer.prompt(turns, tools)
        completions = [renderer.chains(turns + rest, len(turns), tools, notes, prompt) for rest in record.completions]
        if len(completions) == 1 and record.label is None:
            return self._by_turn(record, completions[0])
        start, end = self.clipper.middle(prompt)
        clipped = prompt[:start] + prompt[end:]

        def path_text(chain: Chain) -> PathText:
            pieces, context = self.clipper.first_pieces(chain.pieces), chain.prompt
            if chain.start == len(turns):
                return PathText(pieces)
            if context.startswith(prompt[:end]):
                context = context[:start] + context[end:]
            return PathText(pieces, context[: len(clipped)] + self.clipper.start(context[len(clipped) :]))

        return [Draft(record, clipped, [list(map(path_text, chains)) for chains in completions], chat=True)]

    def frame(self, draft: Draft) -> list[str]:
        """The prompt's text before and after the content of its last user or tool turn."""
        record, turns = draft.record, list(draft.record.turns)
        at = -2 if turns[-1]["role"] == "assistant" else -1
        turns[at] = turns[at] | {"content": ANSWER}
        text = self.chats.of(record).prompt(turns, record.tools) if draft.chat else _transcript_prompt(turns)
        before, _, after = text.partition(ANSWER)
        return [self.clipper.both_ends(before), self.clipper.both_ends(after)]

    def _by_turn(self, record: Record, chains: Iterable[Chain]) -> list[Draft]:
        """One draft for each chain of an SFT completion, whose turns need no joint score."""
        turns, drafts = record.turns + record.completions[0], list[Draft]()
        for chain in chains:
            prompt, completion = turns[: chain.start], turns[chain.start : chain.end]
            part = replace(record, prompt=prompt, completions=[completion], whole=False)
            path_text = PathText(self.clipper.first_pieces(chain.pieces))
            drafts.append(Draft(part, self.clipper.both_ends(chain.prompt), [[path_text]], True, follows=bool(drafts)))
        if len(drafts) == 1:
            drafts[0].record.whole = record.whole
        return drafts

    def _plain(self, record: Record) -> Draft:
        # Text that already has BOS and EOS must not get them twice.
        prompt = str(record.prompt).removeprefix(self._bos)
        completions = [completion.removesuffix(self._eos) for completion in record.completions]
        record = replace(record, prompt=prompt, completions=completions)
        self._check_text([prompt, *completions])
        is_split = record.whole and self.config.overlong == "auto"
        responses = [[PathText([(text if is_split else self.clipper.start(text), True)])] for text in completions]
        return Draft(record, self.clipper.both_ends(prompt), responses, chat=False)

    def _as_rendered(self, record: Record) -> Draft:
        """Keep a prompt that is already in the template's format, and end the completions as the template does."""
        prompt, images = str(record.prompt), image_format(self.tokenizer)
        if images:
            images.check(prompt := images.in_place(prompt))
            if MARK.match(prompt):
                raise Drop(UNEVEN) from ValueError("the rendered prompt has no place for its image")
        prompt, closing = self._rendered.with_bos(prompt), self.chats.endings.closing
        stop = self.chats.endings.answer.stop
        texts = [text.rpartition(stop)[0] if text.rstrip().endswith(stop) else text for text in record.completions]
        completions = [text.removesuffix(self._eos) for text in texts]
        contents = [text for completion in completions for text in _texts(turn("assistant", completion))]
        self._check_text([self._control.sub("", prompt), *contents])
        responses = [[PathText([(self.clipper.start(completion + closing), True)])] for completion in completions]
        return Draft(record, self.clipper.both_ends(prompt), responses, chat=True)

    @cached_property
    def _rendered(self) -> RenderedPrompts:
        assert self.template
        return RenderedPrompts(self.template, self._control)

    def _with_options(self, record: Record, notes: Counter[str]) -> Record:
        """Merge the run's template options into the record's own, which take precedence."""
        options = self.config.template_options | (record.options or {})
        options |= self.chats.thinking_options(record, options)
        if not options:
            return record
        if reserved := sorted(RESERVED.intersection(options)):
            raise Drop("a template option with a reserved name") from ValueError(reserved[0])
        self._check_text([to_json(record.options)])
        for name in options:
            if self.template and not self.template.mentions(name):
                notes[f"rows have the template option {name[:60]!r}, which the template does not read"] += 1
        return replace(record, options=options)

    def _transcript(self, completion: Turns, notes: Counter[str]) -> list[Piece]:
        """A completion as transcript pieces, up to its last trained turn and without its first `Assistant:` marker."""
        pieces: list[Piece] = []
        for message in completion:
            if is_trained(message):
                reasoning, text = reasoning_of(message), message["content"]
                if reasoning and self.config.reasoning == "keep" and "</think>" not in text:
                    reasoning, text = "", THINK.around(reasoning) + text
                pieces += [(ASSISTANT, False), *masked_pieces(" " + text, message)]
                notes[LOST_REASONING] += bool(reasoning)
            elif message["role"] == "assistant":
                pieces += [(ASSISTANT, False), (" " + message["content"], False)]
            else:
                pieces.append((transcript([message]), False))
        while not pieces[-1][1]:
            pieces.pop()
        return self.clipper.first_pieces(pieces[1:])

    @cached_property
    def _control(self) -> re.Pattern[str]:
        """A pattern for the tokens that a user's text must not contain: special tokens and the template's markers."""
        added = self.tokenizer.added_tokens_decoder.values()
        markers = self.template.markers if self.template else []
        tokens = {token.content for token in added if token.special or token.content in markers}
        return re.compile("|".join(map(re.escape, sorted(tokens | {self._eos}))))

    def _check_text(self, texts: list[str]) -> None:
        """Drop a record whose text contains a control token or an unusable image, or cannot be encoded."""
        text = "\n".join(texts)
        if self.config.control_tokens == "drop" and self._control.search(text):
            raise Drop("control token in the text")
        if images := image_format(self.tokenizer):
            images.check(text)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise Drop("half of a surrogate pair in the text") from None


def _transcript_prompt(turns: Turns) -> str:
    return transcript(turns) + ("" if turns[-1]["role"] == "assistant" else ASSISTANT)


def _unwrapped(record: Record) -> tuple[str, list[str]]:
    """The plain prompt and completions of a record whose user turn is a rendered prompt, with no other context."""
    record = merge_record(record)
    by_role = {message["role"]: message["content"] for message in record.turns}
    is_one_exchange = len(by_role) == len(record.prompt) and all(len(turns) == 1 for turns in record.completions)
    is_text = not uses_tools(record) and all(message.keys() <= _TEXT_KEYS for message in record.messages)
    has_question = "user" in by_role and contains_all(by_role["user"], [by_role.get("system", "")])
    if not (is_one_exchange and is_text and has_question):
        raise Drop("a rendered prompt among other turns")
    begun = by_role.get("assistant", "")
    prompt = by_role["user"] if by_role["user"].rstrip().endswith(begun.strip()) else by_role["user"] + begun
    return prompt, [completion[0]["content"] for completion in record.completions]


def _texts(message: Message) -> list[str]:
    """A turn's texts without inline reasoning tags, which some tokenizers count as control tokens."""
    if message["role"] == "assistant" and "</think>" in message["content"]:
        inline, answer = THINK.split(message["content"])
        message = message | {"content": f"{THINK.inside(inline)}\n{answer}"}
    return [text for text in message.values() if isinstance(text, str)]
