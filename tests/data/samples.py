"""Rows and small tokenizers for the data tests."""

import json
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

HH, SHP, SE = "Anthropic/hh-rlhf", "stanfordnlp/SHP", "HuggingFaceH4/stack-exchange-preferences"
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
BEGIN, END = "<|begin|>", "<|end|>"

_QWEN = (None, "<|im_end|>", "<|im_end|>", ["<|im_start|>"])
_LLAMA = ("<|begin_of_text|>", "<|eot_id|>", "<|eot_id|>", ["<|start_header_id|>", "<|end_header_id|>"])
_GEMMA = ("<bos>", "<eos>", "<end_of_turn>", ["<start_of_turn>"])
_SENTENCE_END = "<｜end▁of▁sentence｜>"
_DEEPSEEK = ("<｜begin▁of▁sentence｜>", _SENTENCE_END, _SENTENCE_END, ["<｜User｜>", "<｜Assistant｜>"])
# For each of TRL's template files: BOS, EOS, the token that ends a reply, and its other markers.
FAMILIES = {
    "qwen2_5": _QWEN,
    "qwen3": _QWEN,
    "llama3": _LLAMA,
    "llama3_1": _LLAMA,
    "gemma": _GEMMA,
    "gemma3": _GEMMA,
    "mistral": ("<s>", "</s>", "</s>", ["[INST]", "[/INST]"]),
    "deepseek_r1_distill": _DEEPSEEK,
}


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def system(text):
    return {"role": "system", "content": text}


def pair(prompt="Q", chosen="good", rejected="bad"):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def labelled(completion, label):
    return {"prompt": "Q", "completion": completion, "label": label}


def write_workbook(path, **sheets):
    """Each sheet is a list of rows. A cell is a value, or a value with its number format."""
    import openpyxl

    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for number, cells in enumerate(rows, 1):
            for at, cell in enumerate(cells, 1):
                written = sheet.cell(number, at, cell[0] if isinstance(cell, tuple) else cell)
                if isinstance(cell, tuple):
                    written.number_format = cell[1]
    book.save(path)
    return path


def numbered_pairs(size, name="Q"):
    return [pair(f"{name}{number}") for number in range(size)]


def asked(question):
    return f"\n\nHuman: {question}\n\nAssistant:"


def hh_row(question, chosen="good", rejected="bad"):
    return {"chosen": f"{asked(question)} {chosen}", "rejected": f"{asked(question)} {rejected}"}


def shp_row(post, a, score_a, b, score_b):
    scores = {"score_A": score_a, "score_B": score_b, "labels": int(score_a > score_b)}
    return {"post_id": "p", "history": post, "human_ref_A": a, "human_ref_B": b, **scores}


def se_row(question, *answers):
    listed = [{"text": f"<p>{text}</p>", "pm_score": score, "selected": False} for text, score in answers]
    return {"qid": 1, "question": f"<p>{question}</p>", "answers": listed}


def _wrap(core, bos, eos, others, template):
    core.add_special_tokens(list(dict.fromkeys(filter(None, [bos, eos, *others]))))
    if bos:
        first = [(bos, core.token_to_id(bos))]
        core.post_processor = processors.TemplateProcessing(single=[bos, "$A"], special_tokens=first)
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=bos, eos_token=eos, chat_template=template)


def byte_tokenizer(bos=None, eos="</s>", others=(), template=None):
    """A token a byte, except that a space merges with a following 4 or $, as in real vocabularies."""
    merges = [("Ġ", "4"), ("Ġ", "$")]
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    return _wrap(core, bos, eos, others, template)


def prefix_space_tokenizer(template):
    """Like SentencePiece, it starts every text with a space."""
    symbols = ["▁", "\n", *map(chr, range(33, 127))]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    return _wrap(core, "<s>", "</s>", ["<|im_start|>", "<|im_end|>"], template)


def family_tokenizer(name):
    bos, eos, stop, markers = FAMILIES[name]
    file = Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja"
    return byte_tokenizer(bos, eos, [stop, *markers], file.read_text("utf-8"))


def trained_text(tokenizer, response):
    mask = response.mask or [True] * len(response.ids)
    return tokenizer.decode([token for token, trained in zip(response.ids, mask, strict=True) if trained])
