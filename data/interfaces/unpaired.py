"""OpenRLHF's KTO dataset: labelled completions, and batches doubled with mismatched rows for the KL estimate."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from data.batching.batches import pad, pad_mask
from data.batching.collators import rotate
from data.errors import BadValue, Drop, UserError, excerpt, located
from data.interfaces import log, report_skips
from data.layouts.messages import as_content
from data.layouts.turns import turn
from data.layouts.values import as_text
from data.records import Turns
from data.tokens.chat import Chat
from data.tokens.template import Template
from data.tokens.tokenizer import Tokenizer, pad_token_id, shared_length, tokenize
from data.tokens.truncation import keep_tokens

Item = tuple[str, str, int, int]  # prompt, response, label, the prompt's length in tokens
_MISMATCHED = -1


def preprocess_data(
    data: Any,
    input_template: str | None = None,
    input_key: str | None = None,
    output_key: str | None = None,
    label_key: str | None = None,
    apply_chat_template: Callable[..., str] | None = None,
) -> tuple[str, str, int]:
    """A row's prompt, response and label. `apply_chat_template` is a tokenizer's method of that name."""

    def cell(setting: str, key: str | None) -> Any:
        if key not in data:
            raise BadValue(f"{setting}={key!r} is not among the columns {list(data)}. Name one of them.")
        return data[key]

    label = cell("label_key", label_key)
    if label not in (0, 1):
        raise BadValue(f"unknown label {excerpt(label)}. Use 1, 0, True or False.")
    given = cell("input_key", input_key)
    if not apply_chat_template:
        prompt = input_template.format(as_text(given)) if input_template else as_text(given)
        return prompt, as_text(cell("output_key", output_key)), int(label)
    turns = _turns(given, "user")
    context, completion = turns[:-1], turns[-1:]
    if output_key:
        context, completion = turns, _turns(cell("output_key", output_key), "assistant")
    try:
        if not context:
            raise Drop("empty prompt")
        chat = Chat(Template(SimpleNamespace(apply_chat_template=apply_chat_template)))
        prompt, response = chat.exchange(context, completion)
        return prompt, response, int(label)
    except Drop as reason:
        raise _Unusable(str(reason)) from reason.__cause__


class _Unusable(UserError):
    """A row that cannot be used. The dataset skips and counts it, while `preprocess_data` raises it to its caller."""


def _turns(value: object, role: str) -> Turns:
    content = as_content(value)
    return [turn(role, content)] if isinstance(content, str) else content


class UnpairedPreferenceDataset(Dataset[Item]):
    """Prompts, responses and labels for KTO.

    Shuffle its batches, because neighbours that share a prompt give no real mismatch. `num_processors` is ignored: rows
    are read in this process.
    """

    def __init__(
        self,
        dataset: Any,
        tokenizer: Tokenizer,
        max_length: int,
        strategy: Any,
        input_template: str | None = None,
        num_processors: int = 8,
    ) -> None:
        self.tokenizer, self.max_length, self.input_template = tokenizer, max_length, input_template
        self.input_key, self.output_key, self.label_key = (
            getattr(strategy.args, name, None) for name in ("input_key", "output_key", "label_key")
        )
        self.apply_chat_template = None
        if getattr(strategy.args, "apply_chat_template", False):
            template = getattr(strategy.args, "tokenizer_chat_template", None) or None
            self.apply_chat_template = partial(tokenizer.apply_chat_template, chat_template=template)
        self.items: list[Item] = []
        self._warned = False
        skipped: Counter[str] = Counter()
        for number, data in enumerate(dataset, 1):
            try:
                with located(f"Row {number} of the dataset"):
                    row = self.process_data(data)
            except _Unusable as reason:
                skipped[str(reason)] += 1
                continue
            if row["prompt"] is None:
                skipped[f"with a prompt of {max_length - 2} tokens or more"] += 1
            else:
                self.items.append((row["prompt"], row["response"], row["label"], row["prompt_ids_len"]))
        report_skips("UnpairedPreferenceDataset", skipped)

    def process_data(self, data: Any) -> dict[str, Any]:
        """One row's item as a dict. `prompt` is None if the prompt leaves no room for a response."""
        keys = self.input_key, self.output_key, self.label_key
        prompt, response, label = preprocess_data(data, self.input_template, *keys, self.apply_chat_template)
        alone, joined = tokenize(self.tokenizer, [prompt, self._join(prompt, response)])
        return {
            "prompt": prompt if len(alone) < self.max_length - 2 else None,
            "response": response,
            "label": label,
            "prompt_ids_len": shared_length(alone, joined),
        }

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Item:
        return self.items[index]

    def collate_fn(self, item_list: list[Item]) -> tuple[Tensor, Tensor, Tensor, list[int]]:
        """Ids, mask, labels and prompt lengths: the items, then each prompt with the next response."""
        size = len(item_list)
        mismatched = rotate(item_list) if size > 1 else [self._unrelated_item(item_list[0])]
        prompts = [item[0] for item in item_list]
        if not self._warned and any(a == b[0] for a, b in zip(prompts, mismatched, strict=True)):
            self._warned = True
            log.warning("Neighbours in a KTO batch share a prompt, which biases the KL estimate. Shuffle.")
        responses = [item[1] for item in (*item_list, *mismatched)]
        ids = tokenize(self.tokenizer, [*map(self._join, prompts * 2, responses), *prompts])
        eos = self.tokenizer.eos_token_id
        rows = [[*keep_tokens(row, self.max_length, "start")[:-1], eos] for row in ids[: 2 * size]]
        # A mismatched response may merge with the prompt's last token, so its prompt length is measured again.
        lengths = [item[3] for item in item_list] + list(map(shared_length, ids[2 * size :], rows[size:]))
        labels = torch.tensor([item[2] for item in item_list] + [_MISMATCHED] * size, dtype=torch.long)
        return pad(rows, pad_token_id(self.tokenizer)), pad_mask(rows), labels, lengths

    def _join(self, prompt: str, response: str) -> str:
        text, eos = (prompt + response).rstrip("\n"), self.tokenizer.eos_token
        return text if text.endswith(eos) else f"{text} {eos}"

    def _unrelated_item(self, item: Item) -> Item:
        """Find an item with another response, and if possible another prompt, to mismatch a batch of one."""
        others = (other for other in self.items if other[1] != item[1])
        unrelated = (other for other in self.items if other[1] != item[1] and other[0] != item[0])
        if (found := next(unrelated, None) or next(others, None)) is None:
            raise UserError("KTO's KL estimate needs two rows with different responses. Add rows.")
        return found
