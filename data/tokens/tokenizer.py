"""The tokenizer interface that preftune uses, and helpers that convert between text and token ids."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import xxhash

from data.images import MARK, images_in, mark_of
from data.tokens.images import image_format


class Tokenizer(Protocol):
    """The part of transformers' tokenizers that is used. A special token that one lacks is None."""

    chat_template: str | None
    bos_token: str
    eos_token: str
    pad_token: str | None
    bos_token_id: int
    eos_token_id: int
    pad_token_id: int | None
    all_special_ids: list[int]
    special_tokens_map: dict[str, str]
    added_tokens_decoder: Mapping[int, Any]
    model_max_length: int
    truncation_side: str

    def __len__(self) -> int: ...
    def __call__(self, text: str | list[str], **options: Any) -> Any: ...
    def decode(self, ids: Sequence[int], **options: Any) -> str: ...
    def batch_decode(self, rows: Sequence[Sequence[int]], **options: Any) -> list[str]: ...
    def convert_tokens_to_ids(self, token: str) -> int: ...
    def get_vocab(self) -> dict[str, int]: ...
    def get_added_vocab(self) -> dict[str, int]: ...
    def add_tokens(self, tokens: list[str], special_tokens: bool) -> int: ...
    def add_special_tokens(self, tokens: dict[str, str]) -> int: ...
    def get_chat_template(self, template: str | None, tools: list[dict[str, Any]] | None) -> str: ...
    def apply_chat_template(self, turns: list[dict[str, Any]], **options: Any) -> Any: ...
    def save_pretrained(self, folder: Path) -> object: ...


def adds_bos(tokenizer: Tokenizer) -> bool:
    bos = tokenizer.bos_token_id
    return bos is not None and tokenizer("a")["input_ids"][:1] == [bos]


def tokenize(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """Tokenize texts in one batch, without adding special tokens. A vision model's marks become their images."""
    found = _tokenize_text(tokenizer, texts)
    if images := image_format(tokenizer):
        for at in (at for at, text in enumerate(texts) if MARK.search(text)):
            found[at] = images.tokenize(texts[at], lambda text: _tokenize_text(tokenizer, [text])[0])
    return found


def _tokenize_text(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    if not texts:
        return []
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend and not (backend.truncation or backend.padding):
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
    return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]


def tokenize_continuations(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """Tokenize texts that continue other text, without the leading space that some tokenizers add."""
    alone, anchor, joined = tokenize(tokenizer, ["a", "\n", "\na"])
    if joined[-len(alone) :] == alone:
        return tokenize(tokenizer, texts)
    anchored = tokenize(tokenizer, ["\n" + text for text in texts])
    return [
        ids[len(anchor) :] if ids[: len(anchor)] == anchor else tokenize(tokenizer, [text])[0]
        for ids, text in zip(anchored, texts, strict=True)
    ]


def decode_with_marks(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """Text to show, with a mark in place of each image's tokens."""
    texts, done = [], 0
    for start, image in images_in(ids):
        texts += [tokenizer.decode(ids[done:start]), mark_of(image.digest)]
        done = start + image.length
    return "".join([*texts, tokenizer.decode(ids[done:])])


def decode_continuation(tokenizer: Tokenizer, before: Sequence[int], ids: Sequence[int], **options: Any) -> str:
    """Decode ids that follow the ids `before`, keeping the leading space that some tokenizers drop."""
    context = list(before[-4:])
    start, joined, alone = tokenizer.batch_decode([context, [*context, *ids], ids], **options)
    return joined[len(start) :] if joined.startswith(start) else alone


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the common prefix of two sequences."""
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def pad_token_id(tokenizer: Tokenizer) -> int:
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def tokenizer_fingerprint(tokenizer: Tokenizer) -> str:
    tokenize(tokenizer, ["a"])  # a first call clears truncation settings that came with the file
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    parts = [rules, tokenizer.chat_template, tokenizer.special_tokens_map, adds_bos(tokenizer)]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, default=str).encode())


def with_processor_bos(tokenizer: Tokenizer, ids: list[int], chat: object) -> list[int]:
    """A template writes its own BOS. If it writes none, as LLaVA's, a processor adds it to a chat with images."""
    bos = [tokenizer.bos_token_id]
    lacks_bos = image_format(tokenizer) and ids[:1] != bos and MARK.search(str(chat)) and adds_bos(tokenizer)
    return bos + ids if lacks_bos else ids
