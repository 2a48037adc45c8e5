"""The built-in tiny model, loaded without the product, as an oracle."""

from transformers import AutoModelForCausalLM

from tests.support import plain_log_prob
from trainers.models import tiny

TOKENIZER = tiny.tiny_tokenizer()


def tiny_model():
    return tiny.tiny_model(AutoModelForCausalLM, tiny.tiny_config()).eval()


def saved(model, folder):
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


def log_prob(model, prompt, reply):
    reply_ids = [*TOKENIZER(reply, add_special_tokens=False).input_ids, TOKENIZER.eos_token_id]
    return plain_log_prob(model, TOKENIZER(prompt).input_ids, reply_ids)
