"""Small students and teachers, and a plain loop that distils one into the other."""

import torch
from transformers import AutoModelForCausalLM

from tests.support import phrase
from trainers.models import tiny

TOKENS = len(tiny.tiny_tokenizer())
ROWS = [
    {"prompt": [{"role": "user", "content": f"{at}. {phrase(at, 1 + at % 3)}?"}], "hint": f"Say {at}." * (at != 1)}
    for at in range(6)
]
LR, EPS = 1e-3, 1e-4  # Adam's usual epsilon would turn rounding errors in the smallest gradients into whole steps
DISTILL = (
    *("mode=distill", "train.batch_size=3", "sampling.max_new_tokens=10", "data.shuffle=false"),
    *("train.schedule=constant", f"train.lr={LR}", f"train.eps={EPS}"),
)


@torch.no_grad()
def write_model(folder, seed, tokenizer=None, ends=2, dtype=torch.float32, **sizes):
    """A model that is far from uniform, and ends about half of its short completions with the token `ends`."""
    config, tokenizer = tiny.tiny_config(), tokenizer or tiny.tiny_tokenizer()
    config.update({"initializer_range": 0.1, "eos_token_id": tokenizer.eos_token_id} | sizes)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    model.get_input_embeddings().weight[:, 0] = 2
    model.lm_head.weight[ends, 0] = 1.8
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def divergence(student, teacher, loss="reverse_kl", mix=0.5):
    """For each row of two tables of probabilities."""

    def kl(a, b):
        return (a * (a / b).log()).sum(-1)

    mixture = mix * teacher + (1 - mix) * student
    jsd = mix * kl(teacher, mixture) + (1 - mix) * kl(student, mixture)
    return {"reverse_kl": kl(student, teacher), "forward_kl": kl(teacher, student), "jsd": jsd}[loss]


def next_tokens(model, prompt, reply, temperature=1.0):
    """[reply, tokens] probabilities from one plain pass."""
    logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1, :TOKENS]
    return (logits.double() / temperature).softmax(1)


def plain_steps(result, student, teacher, compare=divergence, shown=lambda line, prompt: prompt, temperature=1.0):
    """The loss and the gradient's norm of each step on a run's samples. `shown` gives the teacher's prompt."""
    student, teacher = (AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for path in (student, teacher))
    optimizer, lines = (
        torch.optim.AdamW(student.parameters(), LR, eps=EPS, weight_decay=0),
        result.lines("samples.jsonl"),
    )
    for step in sorted({line["step"] for line in lines}):
        values = []
        for line in (line for line in lines if line["step"] == step):
            for turn in line.get("turns", [line]):
                prompt, reply = turn["prompt_ids"], turn["reply_ids"]
                with torch.no_grad():
                    theirs = next_tokens(teacher, shown(line, prompt), reply, temperature)
                values.append(compare(next_tokens(student, prompt, reply, temperature), theirs))
        (loss := torch.cat(values).mean()).backward()
        yield loss.item(), torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()


def assert_follows(result, steps):
    own = torch.tensor([result.curve(), result.curve("train/grad_norm")]).T
    torch.testing.assert_close(own, torch.tensor(list(steps)), rtol=1e-4, atol=0)
