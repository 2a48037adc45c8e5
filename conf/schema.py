"""Every config key, with its type, its default and what it does.

The YAML files beside this one are presets over these defaults. `pipeline.checks` refuses impossible
values, reading the `choices` and bounds that are declared here.
"""

from dataclasses import dataclass, field
from typing import Any


def key(default: Any, **rules: Any) -> Any:
    """A field with rules: `choices`, `least`, `most`, `above`, `below`, or the `modes` that read it."""
    return field(default=default, metadata=rules)


@dataclass
class Columns:
    # The column that holds the prompt, as text or messages.
    prompt: str | None = None
    # The column that holds a single reply.
    completion: str | None = None
    # The column that holds the preferred reply of a pair.
    chosen: str | None = None
    # The column that holds the other reply of a pair.
    rejected: str | None = None
    # The column that says whether a reply is desirable.
    label: str | None = None
    # The column that holds a whole conversation.
    messages: str | None = None
    # The column that holds a system prompt.
    system: str | None = None
    # The column that holds a list of replies, best first unless they have scores.
    responses: str | None = None
    # The column that holds a score for each reply of the list.
    scores: str | None = None
    # The column that holds plain text.
    text: str | None = None


@dataclass
class Source:
    # A file, a folder, a glob or a hub dataset id.
    path: str | None = None
    # The same for held-out rows. Null: the evaluation split of `path`, or else `data.eval_fraction`.
    eval_path: str | None = None
    # A folder inside the dataset, such as helpful-base. Null: all of it.
    subset: str | None = None
    # The commit or tag of a hub dataset.
    revision: str | None = None
    # The split to train on.
    split: str = "train"
    # The split to evaluate on. Null: validation or test, where there is one.
    eval_split: str | None = None
    # Read a hub dataset as it downloads, and only as far as needed.
    streaming: bool = False
    # The text encoding of the files. Null: UTF-8, UTF-16 or Windows-1252, as found.
    encoding: str | None = None
    # How rows are read. Null: detected from the columns.
    layout: str | None = None
    # Your names for the standard columns.
    columns: Columns = field(default_factory=Columns)
    # The part of an overlong prompt that stays.
    keep: str = key("end", choices=("end", "start"))
    # This source's share of a mix. Give one to every source, or to none to join them.
    weight: float | None = key(None, above=0)


@dataclass
class Data:
    # The datasets, by name. Presets write here; `+data.sources.mine.path=FILE` adds one.
    sources: dict[str, Source] = field(default_factory=dict)
    # For `data=local`: a file, a folder, a glob or a hub dataset id.
    path: str | None = None
    # For `data=local`: the same for held-out rows.
    eval_path: str | None = None
    # For `data=local`: your names for the standard columns.
    columns: Columns = field(default_factory=Columns)
    # The share of prompts held out from a source that has no evaluation split; 0 for none.
    eval_fraction: float = key(0.05, least=0, below=1)
    # The most tokens in a prompt plus one response.
    max_length: int = key(1024, least=2)
    # The prompt of an overlong example gives way down to this many tokens. Null: half of `max_length`.
    max_prompt_length: int | None = key(None, least=1)
    # What happens to an example over `max_length`.
    overlong: str = key("truncate", choices=("truncate", "drop"))
    # Train on at most this many examples, the first of each source. Null: all.
    max_examples: int | None = key(None, least=1)
    # Evaluate on at most this many examples; 0 for no evaluation. Null: all.
    max_eval_examples: int | None = key(None, least=0)
    # The most pairs taken from one prompt's list of replies.
    max_pairs: int = key(64, least=1)
    # Stop when more than this share of a source's rows is unusable.
    max_dropped: float = key(0.5, least=0, most=1)
    # Draw a new order of examples for each epoch.
    shuffle: bool = True
    # Use the chat template. auto: for messages, and for transcripts and instructions if there is one.
    chat: bool | str = key("auto", choices=("auto", True, False))
    # The chat template: chatml, or a Jinja file. Null: the tokenizer's, or ChatML if messages need one.
    template: str | None = None
    # What happens to a row whose text spells one of the tokenizer's control tokens.
    control_tokens: str = key("drop", choices=("drop", "keep"))
    # A weighted mix ends when every source has been seen (smaller ones repeat), or when one runs out.
    stopping: str = key("all_exhausted", choices=("all_exhausted", "first_exhausted"))

    @property
    def prompt_floor(self) -> int:
        return self.max_prompt_length or self.max_length // 2


@dataclass
class Model:
    # A hub id or a folder, such as an earlier run's model/. `tiny` is the built-in random model.
    path: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # The model that rewards are measured against. Null: the policy as training starts.
    reference: str | None = None
    # The commit or tag of `path` on the hub.
    revision: str | None = None
    # Let the model's repository run its own Python code.
    trust_remote_code: bool = False


@dataclass
class Mode:
    # Set by `mode=...`.
    name: str = key("dpo", choices=("sft", "dpo", "kto"))
    # The loss. dpo: sigmoid or ipo. Null: the mode's first.
    loss: str | None = None
    # How strongly the policy is held to the reference.
    beta: float = key(0.1, above=0, modes=("dpo", "kto"))
    # The share of preferences assumed to be flipped, for the sigmoid loss.
    label_smoothing: float = key(0.0, least=0, below=0.5, modes=("dpo",))
    # The weight of desirable examples.
    desirable_weight: float = key(1.0, above=0, modes=("kto",))
    # The weight of undesirable examples.
    undesirable_weight: float = key(1.0, above=0, modes=("kto",))


@dataclass
class Train:
    # Examples in one optimizer step, over all ranks.
    batch_size: int = key(8, least=1)
    # Tokens in one forward pass. It sets memory and speed, never the result. Null: chosen for the device.
    micro_tokens: int | None = key(None, least=1)
    # Passes over the data.
    epochs: int = key(1, least=1)
    # Train for exactly this many steps, in place of `epochs`.
    max_steps: int | None = key(None, least=1)
    # The peak learning rate. Each mode sets its own.
    lr: float = key(1e-5, least=0)
    # How the rate falls to 0 after the warm-up.
    schedule: str = key("linear", choices=("constant", "linear", "cosine"))
    # Steps over which the rate rises to its peak.
    warmup_steps: int = key(0, least=0)
    # AdamW's decay of matrices. Biases and norms do not decay.
    weight_decay: float = key(0.0, least=0)
    # Clip the gradient to this norm; 0 for no clipping.
    max_grad_norm: float = key(1.0, least=0)
    # The precision of matrix products; trained weights stay fp32. auto: bf16 on a GPU that has it.
    precision: str = key("auto", choices=("auto", "fp32", "bf16"))
    # packed computes each prompt once; padded suits any model. auto: packed where it proves right.
    layout: str = key("auto", choices=("auto", "packed", "padded"))
    # Recompute activations in the backward pass, to save memory.
    gradient_checkpointing: bool = False
    # Steps between lines of metrics.jsonl.
    log_every: int = key(1, least=1)
    # Steps between evaluations; 0 for before and after training only.
    eval_every: int = key(0, least=0)
    # Held-out prompts that the model answers before and after training, for you to read.
    show_replies: int = key(1, least=0)


@dataclass
class Config:
    # What to do.
    task: str = key("train", choices=("train", "inspect"))
    # The seed of the data order, of mixing and of new weights.
    seed: int = key(0, least=0, below=2**32)
    # Where results go. Null: a new folder under outputs/.
    run_dir: str | None = None
    # Where tokens and reference scores are kept between runs.
    cache_dir: str = "${oc.env:XDG_CACHE_HOME,'~/.cache'}/preftune"
    # The objective.
    mode: Mode = field(default_factory=Mode)
    # The datasets, and how they become tokens.
    data: Data = field(default_factory=Data)
    # The policy and its reference.
    model: Model = field(default_factory=Model)
    # The optimizer and the loop.
    train: Train = field(default_factory=Train)
