"""The agents' race: its tools, and a model that calls one of them in every turn.

A small model makes no valid call untrained, and a trained one would give each side other numbers of turns. So the race
has random weights of the given shape, whose embeddings and head spell a sentence of random words and then a call.
"""

from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

TURNS = 4
CITIES = ("Oslo", "Lima", "Cairo", "Perth")
_WORDS, _CHOICES = 16, 4  # before a call, and for each of them
_CALL = ["\n<tool_call>", '\n{"name": "forecast",', ' "arguments":', ' {"city": "', None, '"}}\n</tool_call>']
_EMBEDDING_SCALE, _LOGIT = 10.0, 25.0  # so that the blocks hardly change which token comes next


def forecast(city: str) -> str:
    """Gives the weather that is expected in a city tomorrow, with the temperature and the wind.

    Args:
        city: The name of the city, in English.
    """
    return f"Tomorrow {city} has {len(city) * 4} degrees, a light wind from the west, and some rain in the afternoon."


def find_trains(origin: str, destination: str, day: str, changes: int = 1) -> str:
    """Lists the trains between two stations on one day, with their times and prices.

    Args:
        origin: The station at which the journey starts.
        destination: The station at which the journey ends.
        day: The day of the journey, as year, month and day.
        changes: The most changes of train that the traveller accepts.
    """
    return f"No train runs from {origin} to {destination} on {day} with {changes} changes."


def book_room(city: str, day: str, nights: int, guests: int = 1, budget: int = 200) -> str:
    """Books a room in a hotel, and gives the number of the booking. Ask the traveller before you use it, as a
    booking cannot be cancelled.

    Args:
        city: The city in which the hotel is.
        day: The day of arrival, as year, month and day.
        nights: How many nights the guests stay.
        guests: How many people share the room.
        budget: The highest price for one night that the guests accept, in the currency of that city, with breakfast
            and all taxes included.
    """
    return f"No room for {guests} at {budget} is free in {city} for {nights} nights from {day}."


TOOLS = [forecast, find_trains, book_room]


def prompts(count: int) -> list[dict[str, Any]]:
    questions = (f"I have {at + 2} free days, and like {CITIES[at % 4]}. Where should I go?" for at in range(count))
    return [{"prompt": [{"role": "user", "content": question}]} for question in questions]


@torch.no_grad()
def write_model(config: Any, tokenizer: Any, folder: Path) -> str:
    """It has Qwen2.5's template, whose calls TRL can parse, and a head of its own."""
    package = find_spec("trl")
    assert package and package.origin
    tokenizer.chat_template = (Path(package.origin).parent / "chat_templates" / "qwen2_5.jinja").read_text("utf-8")
    pieces = [[f" word{at}{letter}" for letter in "abcd"[:_CHOICES]] for at in range(_WORDS)]
    pieces[0] = [word.strip().title() for word in pieces[0]]
    pieces += [[piece] if piece else list(CITIES) for piece in _CALL]
    tokenizer.add_tokens([piece for choices in pieces for piece in choices])
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    line_break, eos = tokenizer.encode("\n", add_special_tokens=False), tokenizer.eos_token_id
    chain = [line_break, *map(tokenizer.convert_tokens_to_ids, pieces), [eos]]
    config.update({"vocab_size": len(tokenizer), "tie_word_embeddings": False, "initializer_range": 0.02})
    config.update({"eos_token_id": eos})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    codes = torch.linalg.qr(torch.randn(embeddings.shape[1], len(chain))).Q.T * embeddings.shape[1] ** 0.5
    for code, (before, after) in zip(codes, pairwise(chain), strict=False):
        embeddings[before] += _EMBEDDING_SCALE * code
        head[after] += _LOGIT * code / len(code)
    model.generation_config = GenerationConfig(eos_token_id=eos, pad_token_id=tokenizer.pad_token_id)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
