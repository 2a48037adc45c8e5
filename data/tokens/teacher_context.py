"""`teacher.context`: text that the teacher reads before the first question, and that the student never sees."""

from collections.abc import Sequence

from data.examples import Example, Response
from data.layouts.values import is_blank
from data.reading.rows import column_name
from data.records import to_json
from data.tokens.endings import Endings
from data.tokens.template import Template
from data.tokens.tokenizer import Tokenizer, adds_bos, tokenize, tokenize_continuations


class ContextFormat:
    """Inserts the context into tokens, so that a sampled turn keeps its ids whatever came before it."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[int], column: str) -> None:
        self.tokenizer, self.column = tokenizer, column_name(column)
        header = Endings(Template(tokenizer), stops).user_header.strip() if tokenizer.chat_template else ""
        (self._header,) = tokenize_continuations(tokenizer, [header])
        self._bos = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []
        self._control = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

    def ids_of(self, columns: dict[str, object]) -> list[int]:
        """A row's context and the blank line after it, or nothing if the row has none."""
        cell = next((value for name, value in columns.items() if column_name(name) == self.column), None)
        if is_blank(cell) or not (text := _as_text(cell).strip()):
            return []
        text += "\n\nA"  # the line breaks are tokenized as they are before a word
        if any(token in text for token in self._control):
            return self.tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"][:-1]
        return tokenize(self.tokenizer, [text])[0][:-1]

    def inserted(self, example: Example) -> Example:
        """The example as the teacher reads it. Each path is written out whole, and the forest shares them again."""

        def path_of(path: Response) -> Response:
            before = path.context(example.prompt)
            ids, mask = before + path.ids, [False] * len(before) + (path.mask or [True] * len(path.ids))
            at, added = self._place(ids[: mask.index(True)]), example.teacher_context
            return Response([*ids[:at], *added, *ids[at:]], [*mask[:at], *[False] * len(added), *mask[at:]])

        responses = [list(map(path_of, response.paths)) for response in example.responses]
        return Example([], [Response(main.ids, main.mask, branches=branches) for main, *branches in responses])

    def _place(self, prompt: list[int]) -> int:
        """Where the first user turn's text starts, or else where the text does."""
        size = len(self._header)
        ends = (at + size for at in range(len(prompt)) if size and prompt[at : at + size] == self._header)
        if (at := next(ends, None)) is None:
            return len(self._bos) if prompt[: len(self._bos)] == self._bos else 0
        return at + (self.tokenizer.decode(prompt[at : at + 1]).isspace())


def _as_text(cell: object) -> str:
    """Text as it is, and the contents of messages or of a list as paragraphs."""
    if isinstance(cell, list):
        return "\n\n".join(map(_as_text, cell))
    if isinstance(cell, dict) and isinstance(cell.get("content"), str):
        return cell["content"]
    return cell if isinstance(cell, str) else to_json(cell)
