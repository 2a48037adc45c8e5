"""ROLL's DPO data path: encode pairs through a chat template, drop the long ones, pad and interleave."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from data.batching.batches import flatten, pad
from data.errors import Drop, UserError, excerpt, first_line
from data.interfaces import report_skips
from data.layouts.prompts import join_input
from data.layouts.turns import turn
from data.layouts.values import as_text
from data.tokens.chat import Chat
from data.tokens.installing import CHATML
from data.tokens.template import Template
from data.tokens.tokenizer import Tokenizer, pad_token_id, tokenize, tokenize_continuations

Columns = dict[str, list[Any]]
# None stands for the tokenizer's own template.
TEMPLATES = {"native": None, "qwen2_5": None, "qwen2_5_dpo": None, "chatml": CHATML}


def get_encode_function(
    template_name: str, tokenizer: Tokenizer, chosen_key: str, rejected_key: str
) -> Callable[[Columns], Columns]:
    """A function from a batch of columns to ids and masks. It neither truncates nor adds a token."""
    if template_name not in TEMPLATES:
        raise UserError(f"There is no template {template_name!r}. Choose one of: {', '.join(TEMPLATES)}.")
    if not (TEMPLATES[template_name] or tokenizer.chat_template):
        raise UserError(f"{template_name} is the tokenizer's chat template, but it has none. Use chatml.")
    chat = Chat(Template(tokenizer, TEMPLATES[template_name]))

    def render(question: str, answer: object) -> tuple[str, str]:
        try:
            return chat.exchange([turn("user", question)], [turn("assistant", as_text(answer))])
        except Drop as reason:
            cause = first_line(reason.__cause__ or reason)
            raise UserError(f"The template rejects {excerpt(question)}: {cause}. Use chatml.") from None

    def encode(batch: Columns) -> Columns:
        if missing := [key for key in ("instruction", chosen_key, rejected_key) if key not in batch]:
            raise UserError(f"There is no column {missing[0]!r} among {list(batch)}. Rename one to it.")
        instructions = batch["instruction"]
        extras = batch["input"] if "input" in batch else [None] * len(instructions)
        questions = list(map(join_input, map(as_text, instructions), extras))
        chosen, rejected = (list(map(render, questions, batch[key])) for key in (chosen_key, rejected_key))
        prompts = tokenize(tokenizer, [prompt for prompt, _ in chosen])
        encoded: Columns = {}
        for ids, mask, side in (("chosen_ids", "c_mask", chosen), ("reject_ids", "r_mask", rejected)):
            completions = tokenize_continuations(tokenizer, [completion for _, completion in side])
            encoded[ids] = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
            encoded[mask] = [[1] * len(row) for row in encoded[ids]]
        return encoded | {"prompt_ids_lens": [len(prompt) for prompt in prompts]}

    return encode


def preprocess_dataset(
    dataset: Any, prompt_len: int, encode_function: Callable[[Columns], Columns], num_proc: int | None = None
) -> Any:
    """Add the encoded columns, and drop each pair with a whole sequence over `prompt_len` tokens."""
    workers = num_proc if num_proc and min(num_proc, len(dataset)) > 1 else None
    encoded = dataset.map(encode_function, batched=True, num_proc=workers, load_from_cache_file=False)
    kept = encoded.filter(
        lambda chosen, rejected: max(len(chosen), len(rejected)) <= prompt_len,
        input_columns=["chosen_ids", "reject_ids"],
        load_from_cache_file=False,
    )
    report_skips("preprocess_dataset", Counter({f"longer than {prompt_len=}": len(encoded) - len(kept)}))
    return kept


@dataclass
class DataCollatorWithPaddingForDPO:
    """Collates pairs as the rows chosen 0, rejected 0, chosen 1, and so on.

    They are padded on the right, to `max_length` or to the longest.
    """

    tokenizer: Tokenizer
    max_length: int | None = None
    return_tensors: str = "pt"

    def __post_init__(self) -> None:
        if self.return_tensors not in ("pt", "np"):
            raise UserError(f"return_tensors={self.return_tensors!r} is not supported. Use pt or np.")

    def __call__(self, batch: list[dict[str, Any]]) -> dict[str, Any]:
        rows = flatten((item["chosen_ids"], item["reject_ids"]) for item in batch)
        if self.max_length is not None and (longest := max(map(len, rows))) > self.max_length:
            raise UserError(
                f"A sequence has {longest} tokens, over max_length={self.max_length}. "
                "Raise it, or give the same number to preprocess_dataset as prompt_len."
            )
        mask = pad(flatten((item["c_mask"], item["r_mask"]) for item in batch), 0, self.max_length)
        tensors = {
            "input_ids": pad(rows, pad_token_id(self.tokenizer), self.max_length),
            "attention_mask": mask,
            "prompt_id_lens": mask.new_tensor(flatten([int(item["prompt_ids_lens"])] * 2 for item in batch)),
            "position_ids": (mask.cumsum(dim=1) - 1).clamp(min=0),
        }
        return tensors if self.return_tensors == "pt" else {name: t.numpy() for name, t in tensors.items()}
