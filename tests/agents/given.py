"""Tools, environments and agents as users write them, and a tiny model that calls tools at random."""

import json

import torch
from transformers import AutoModelForCausalLM

from trainers.models import tiny

CALLS = [f'Tool call: {{"name": "add", "arguments": {{"a": {a}, "b": 2}}}}' for a in (1, 5)]
WORDS = [*CALLS, 'Tool call: {"name" ', "Yes", "No"]
ROWS = [{"prompt": f"Question {'?' * at}", "answer": at} for at in range(1, 5)]
HERE = "tests.agents.given"


@torch.no_grad()
def write_caller(folder):
    """A model that writes little but `WORDS` and its end token, with odds that depend on the whole context."""
    tokenizer, config = tiny.tiny_tokenizer(), tiny.tiny_config()
    tokenizer.add_tokens(WORDS)
    config.update({"vocab_size": len(tokenizer), "initializer_range": 0.05})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.get_input_embeddings().weight[:, 0] = 2
    likely = [*tokenizer.convert_tokens_to_ids(WORDS), tokenizer.eos_token_id]
    model.lm_head.weight[likely, 0] = torch.tensor([2, 2, 1.9, 2, 2, 2.15])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Two.
    """
    return a + b


def varied(completion_ids, **_):
    return [sum(at * token for at, token in enumerate(ids, 1)) % 7 for ids in completion_ids]


class Counter:
    def reset(self, answer=0, **row):
        self.total = answer
        return f" Start at {answer}."

    def add(self, a: int, b: int) -> int:
        """Adds to the total.

        Args:
            a: One.
            b: Two.
        """
        self.total += a + b
        return self.total

    def get_reward(self):
        return self.total


def totals(environments, **_):
    return [environment.total for environment in environments]


def forgetful(row, base_url):
    """An agent that keeps only the last exchange in its context, so that its episodes fork."""
    import httpx
    from transformers.utils import get_json_schema

    question, last, total = [{"role": "user", "content": row["prompt"]}], [], 0
    for _ in range(3):
        body = json.dumps({"messages": question + last, "tools": [get_json_schema(add)]})
        with httpx.Client(verify=False, trust_env=False) as client:
            message = client.post(f"{base_url}/chat/completions", content=body).json()["choices"][0]["message"]
        results = [add(**json.loads(call["function"]["arguments"])) for call in message.get("tool_calls", ())]
        total += sum(results) + len(message["content"] or "")
        last = [message, {"role": "user", "content": f"So far {total}."}]
    return total
