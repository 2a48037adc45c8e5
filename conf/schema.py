"""Every config key, with its type, its default and what it does.

The YAML files beside this one are presets over these defaults. `pipeline.config.checks` refuses impossible
values according to the rules that `key` attaches to a field.
"""

# ruff: noqa: RUF009  (`key` returns a dataclass field, not a shared mutable default)
import math
import os
from abc import ABCMeta
from dataclasses import InitVar, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conf import conditions as when
from conf.modes import MODES, PROCESSORS, Traits

FALLBACK_TEMPLATE = "chatml"  # for conversations, where the tokenizer has no chat template
TASK_LAYOUT = "task"  # of rows whose prompt an environment or an agent may write

if TYPE_CHECKING:
    Keys = frozenset[str]
else:  # `replace` copies an InitVar, but Hydra, `asdict` and `==` ignore it
    Keys = InitVar[frozenset[str]]


def key(default: Any, **rules: Any) -> Any:
    """A field with rules for its value: `choices`, or the bounds `least`, `most`, `above` and `below`. Also:

    `used_when`: the condition of conditions.py under which a run reads the key. Without one, it is always accepted.
    `may_change_on_resume`: the key cannot alter the result, so it may differ from the stored run's.
    `auto`: the run chooses the value unless it is given. The default here holds until then.
    """
    if callable(default):  # the type of a section or of a mapping
        return field(default_factory=default, metadata=rules)
    return field(default=default, metadata=rules)


@dataclass
class Columns:
    # The column that holds the prompt, as text or messages.
    prompt: str | None = None
    # The column that holds a single completion.
    completion: str | None = None
    # The column that holds the preferred completion of a pair.
    chosen: str | None = None
    # The column that holds the rejected completion of a pair.
    rejected: str | None = None
    # The column that says whether a completion is desirable.
    label: str | None = None
    # The column that holds a whole conversation.
    messages: str | None = None
    # The column that holds a system prompt.
    system: str | None = None
    # The column that holds a list of completions, best first unless they have scores.
    responses: str | None = None
    # The column that holds a score for each completion of the list.
    scores: str | None = None
    # The column that holds plain text.
    text: str | None = None
    # The column that holds the first of two completions that were voted on.
    response_a: str | None = None
    # The column that holds the second of the two completions.
    response_b: str | None = None
    # The column that says which of the two completions won: A, B or tie.
    winner: str | None = None
    # The column that gives the winner as a number: negative for the first, positive for the second, 0 for a tie.
    preference: str | None = None
    # The column that lists the tools which the model may call.
    tools: str | None = None
    # The column that holds an image or a list of them. `none` trains on the text alone.
    images: str | None = None


@dataclass
class Votes:
    # Your own labels for a desirable completion, such as [4,5]. If a number is listed, only listed numbers count.
    good: list[str] | None = None
    # Your own labels for an undesirable completion.
    bad: list[str] | None = None
    # Your own votes for the first of two completions.
    a: list[str] | None = None
    # Your own votes for the second completion.
    b: list[str] | None = None
    # Labels and votes whose rows are skipped, such as [neutral,unsure].
    skip: list[str] | None = None


@dataclass
class Source(metaclass=ABCMeta):  # noqa: B024
    # A file, a folder, a glob or a hub dataset id.
    path: str | None = None
    # Like `path`, for held-out rows. Null: the evaluation split of `path`, or else `data.eval_fraction`.
    eval_path: str | None = None
    # A config of the dataset, or a folder inside it, such as helpful-base. Null: the default config, or all of it.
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
    # The sheets of a workbook to read, such as [May,June]. Null: the one that holds a table of known columns.
    sheets: list[str] | None = None
    # How rows are read. Null: detected from the columns.
    layout: str | None = None
    # Your names for the standard columns. A name like `data.ask` reads a nested field; `none` means no such column.
    columns: Columns = field(default_factory=Columns)
    # False: under `data.chat=auto`, this source's plain prompts stay plain text. Conversations get the template.
    chat: bool = True
    # Which end of a prompt survives truncation. Under `data.overlong=auto`, end also keeps the prompt's opening.
    keep: str = key("end", choices=("end", "start"))
    # This source's share of a mix. Give a weight to every source, or to none to concatenate them.
    weight: float | None = key(None, above=0)


@dataclass
class Data:
    # The datasets, by name. Presets write here; `+data.sources.mine.path=FILE` adds one.
    sources: dict[str, Source] = field(default_factory=dict)
    # Your own data: a file, a folder, a glob or a hub dataset id. It implies `data=local`.
    path: str | None = key(None, used_when=when.LOCAL_DATA)
    # Like `path`, for held-out rows.
    eval_path: str | None = key(None, used_when=when.LOCAL_DATA)
    # Your names for the standard columns.
    columns: Columns = key(Columns, used_when=when.LOCAL_DATA)
    # What the values of a label or winner column mean, in addition to the usual values.
    votes: Votes = field(default_factory=Votes)
    # The share of prompts held out from a source without an evaluation split. auto: 5%, and more of a small file.
    eval_fraction: float = key(0.05, least=0, below=1, auto=True)
    # The most tokens in a prompt plus one completion. auto: what the data need, within the context and the memory.
    max_length: int = key(1024, least=2, auto=True)
    # A too long example's prompt is cut first, to this length, or less to leave room to sample. Null: `max_length` / 2.
    max_prompt_length: int | None = key(None, least=1)
    # Over `max_length`, auto splits documents and keeps an SFT conversation's start; truncate keeps its end.
    overlong: str = key("auto", choices=("auto", "truncate", "drop"))
    # Train on at most this many examples. Null: all.
    max_examples: int | None = key(None, least=1)
    # Which rows `max_examples` takes. A streamed source, and `shuffle=false`, always take the first rows.
    take: str = key("sample", choices=("sample", "first"))
    # Evaluate on at most this many examples; 0 for no evaluation. Null: all.
    max_eval_examples: int | None = key(None, least=0)
    # The most pairs taken from one prompt's list of completions.
    max_pairs: int = key(64, least=1)
    # Stop when more than this share of a source's rows is unusable.
    max_dropped: float = key(0.05, least=0, most=1)
    # What happens to a pair whose chosen and rejected completions have equal scores.
    ties: str = key("drop", choices=("drop", "keep"))
    # Shuffle the examples for each epoch.
    shuffle: bool = True
    # Use the chat template. auto: wherever there is one, except for documents and prompts that are already rendered.
    chat: bool | str = key("auto", choices=("auto", True, False))
    # The chat template: chatml, or a Jinja file. Null: the tokenizer's, or ChatML if messages need one.
    template: str | None = None
    # Variables for the chat template, set as `+data.template_options.enable_thinking=false`.
    template_options: dict[str, Any] = field(default_factory=dict)
    # Settings of the model's image processor, as `+data.processor_options.do_image_splitting=false`. They are saved.
    processor_options: dict[str, Any] = field(default_factory=dict)
    # Download the images whose http or https addresses the data give.
    fetch_images: bool = False
    # What happens to reasoning that the chat template cannot render. keep extends the template, which is saved.
    reasoning: str = key("keep", choices=("keep", "drop"))
    # What happens to a row whose text contains one of the tokenizer's control tokens.
    control_tokens: str = key("drop", choices=("drop", "keep"))
    # A weighted mix ends when every source has been seen (smaller ones repeat), or when one runs out.
    stopping: str = key("all_exhausted", choices=("all_exhausted", "first_exhausted"))

    @property
    def min_prompt_length(self) -> int:
        return self.max_prompt_length or self.max_length // 2


@dataclass
class Lora:
    # The rank of the adapters; 0 trains all weights.
    rank: int = key(0, least=0)
    # An adapter's output is scaled by alpha / rank. Null: twice the rank.
    alpha: float | None = key(None, above=0, used_when=when.LORA)
    # The names of the layers to adapt, such as [q_proj,v_proj]. Null: the language model's projections and experts.
    targets: list[str] | None = key(None, used_when=when.LORA)
    # Dropout on the adapters' inputs in training. Above 0, the result depends on the micro-batch size and the ranks.
    dropout: float = key(0.0, least=0, below=1, used_when=when.LORA)
    # Scale by alpha / sqrt(rank), as in rank-stabilized LoRA.
    rslora: bool = key(False, used_when=when.LORA)
    # Also train the length of each row of an adapted matrix, as in DoRA.
    dora: bool = key(False, used_when=when.LORA)
    # Layers to train whole and to save with the adapter, such as [embed_tokens,lm_head] or [norm].
    modules_to_save: list[str] | None = key(None, used_when=when.LORA)
    # Also train the embedding and head rows of a stop token that the model has never learned.
    stop_tokens: bool = key(True, used_when=when.LORA)


@dataclass
class Model:
    # A hub id or a folder, such as an earlier run's model/ or adapter/. `tiny` is built in.
    path: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # The reference model. Null: the policy at the start of training.
    reference: str | None = None
    # The commit or tag of `path` on the hub.
    revision: str | None = None
    # The commit or tag of `reference` on the hub.
    reference_revision: str | None = key(None, used_when=when.REFERENCE)
    # Let the model's repository run its own Python code.
    trust_remote_code: bool = key(False, may_change_on_resume=True)
    # Hold the frozen weights under LoRA in 4 or 8 bits.
    quantization: str = key("none", choices=("none", "nf4", "int8"))
    # The dtype of the weights in model/. bf16 halves the size, but rounds away some of what was learned.
    save_dtype: str = key("fp32", choices=("fp32", "bf16"), may_change_on_resume=True)
    # Whether the merged model/ is written beside adapter/. auto: where memory and disk allow.
    save_merged: bool | str = key(
        "auto", choices=("auto", True, False), may_change_on_resume=True, used_when=when.MERGING
    )
    # What is trained besides the language model: nothing, the projector, or the vision tower too.
    vision: str = key("frozen", choices=("frozen", "projector", "all"), used_when=when.TRAINING)
    # The host memory in which a process keeps a frozen tower's encodings of the latest images.
    image_cache_gb: float = key(2.0, least=0, may_change_on_resume=True)
    # Low-rank adaptation.
    lora: Lora = field(default_factory=Lora)


@dataclass
class Mode:
    # Set by `mode=...`.
    name: str = key("dpo", choices=tuple(MODES))
    # A loss of docs/methods.md, or your own as file.py:name or package.module:name. Null: the mode's default.
    loss: str | None = None
    # Your own subclass of the mode's algorithm, as file.py:Class; see docs/architecture.md. Null: the mode's.
    algorithm: str | None = None
    # How strongly the policy is held to the reference. auto: by the loss. `mode=grpo` sets 0, and needs no reference.
    beta: float = key(0.1, least=0, auto=True, used_when=when.BETA)
    # The share of preferences assumed to be flipped.
    label_smoothing: float = key(0.0, least=0, below=0.5, used_when=when.pair_loss_is("sigmoid", "robust", "simpo"))
    # The target margin between the rewards of the chosen and the rejected completion.
    gamma: float = key(0.5, least=0, used_when=when.pair_loss_is("simpo"))
    # The temperature of the blend between the logistic and the exponential loss.
    tau: float = key(0.05, above=0, used_when=when.pair_loss_is("discopop"))
    # The weight of an added SFT loss on the chosen or desirable completions.
    sft_weight: float = key(0.0, least=0, used_when=when.PREFERENCES)
    # The weight of an MoE model's load-balancing loss, which is computed for each example.
    router_weight: float = key(0.0, least=0)
    # Numbers for your own loss or algorithm to read, set as `+mode.options.NAME=VALUE`.
    options: dict[str, float] = key(dict, used_when=when.CUSTOM_CODE)
    # Multiply the rarer class's weight by the ratio of the class counts. auto: unless a weight is given.
    balance: bool = key(False, auto=True, used_when=when.LABELS)
    # The weight of desirable examples.
    desirable_weight: float = key(1.0, above=0, used_when=when.LABELS)
    # The weight of undesirable examples.
    undesirable_weight: float = key(1.0, above=0, used_when=when.LABELS)
    # How many times to sample, score and train. `train.*` describes one round.
    rounds: int = key(3, least=1, used_when=when.ROUNDS)
    # The number of prompts in each round.
    prompts: int = key(16, least=1, used_when=when.ROUNDS)
    # Completions sampled for each prompt. `mode=grpo` sets 8, and `mode=distill` 1, or 8 with a reward.
    samples: int = key(4, least=1, used_when=when.ONLINE)
    # What a prompt's samples become: the best and worst as a pair, all pairs, labels, the best, or tagged targets.
    processor: str = key("iter_dpo", choices=tuple(PROCESSORS), used_when=when.ROUNDS)
    # Each round's reference: the model that the run started from, or the one that the round starts from.
    reference: str = key("start", choices=("start", "previous"), used_when=when.ROUND_REFERENCE)
    # Pairs whose rewards differ by no more than this are skipped.
    min_gap: float = key(0.0, least=0, used_when=when.processor_is("iter_dpo", "ranked"))
    # Only a sample with a reward above this is desirable. Null: one that beats its prompt's mean.
    threshold: float | None = key(None, used_when=when.processor_is("labels", "rs"))
    # A prompt whose samples all score above this is skipped in later rounds. Null: no prompt is skipped.
    mastered: float | None = key(None, used_when=when.ROUNDS)
    # How a prompt is tagged with a reward, from {input} and {reward}. Null: "{input} <rm_score>: {reward} ".
    reward_template: str | None = key(None, used_when=when.processor_is("csft"))
    # Standardise a round's rewards before tagging prompts with them.
    normalize_reward: bool = key(False, used_when=when.processor_is("csft"))
    # The teacher's share of the mixture in the Jensen-Shannon divergence. 0 gives the forward KL, and 1 the reverse.
    mix: float = key(0.5, least=0, most=1, used_when=when.TEACHER & when.loss_is("jsd"))
    # The share of rows for which the student samples. The others are trained on their own completion.
    on_policy: float = key(1.0, least=0, most=1, used_when=when.TEACHER)
    # Optimizer steps on each batch of samples.
    updates: int = key(1, least=1, used_when=when.GROUPS)
    # The lower clipping range: the importance ratio is clipped at 1 - `clip`.
    clip: float = key(0.2, least=0, most=1, used_when=when.CLIPPING & when.loss_is("grpo", "dr_grpo", "gspo", "rloo"))
    # The ratio is also clipped at 1 + `clip_high`. Null: `clip`, or 4 for cispo, where it bounds the weight.
    clip_high: float | None = key(None, least=0, used_when=when.CLIPPING)
    # Divide advantages by their group's standard deviation. Null: yes, except for dr_grpo and rloo.
    scale_advantages: bool | None = key(None, used_when=when.ADVANTAGES)
    # What happens to a completion cut at `sampling.max_new_tokens`. A dropped one still counts in its group's mean.
    unfinished: str = key("train", choices=("train", "drop"), used_when=when.GROUPS)
    # The KL term: estimated from the sampled token, or summed over the vocabulary at each token, without noise.
    kl: str = key("sampled", choices=("sampled", "exact"), used_when=when.KL_TERM)
    # The cap on a token's importance weight, which corrects for the mismatch between vLLM and the trainer.
    importance_cap: float = key(3.0, least=1, used_when=when.ADVANTAGES & when.VLLM)

    @property
    def traits(self) -> Traits:
        return MODES.get(self.name, MODES[Mode.name])  # the checks refuse an unknown name

    @property
    def is_online(self) -> bool:
        """Whether the mode trains on the policy's own samples."""
        return self.traits.sampling != "never"

    @property
    def has_rounds(self) -> bool:
        return self.traits.sampling == "each round"

    @property
    def samples_each_step(self) -> bool:
        return self.traits.sampling == "each step"

    @property
    def trains_reward_model(self) -> bool:
        return self.traits.is_reward_model

    @property
    def has_teacher(self) -> bool:
        return self.traits.has_teacher

    @property
    def trains_as(self) -> str:
        """The mode whose loss is used. For `iterative`, the processor decides."""
        return PROCESSORS.get(self.processor, Mode.name) if self.has_rounds else self.name

    @property
    def loss_traits(self) -> Traits:
        return MODES.get(self.trains_as, self.traits)

    @property
    def loss_input(self) -> str:
        return self.loss_traits.loss_input

    @property
    def has_implicit_reward(self) -> bool:
        """Whether the loss treats beta times the policy's log-ratio as a reward, as DPO and KTO do."""
        return self.loss_input in ("pairs", "labels") and not self.trains_reward_model

    @property
    def loss_name(self) -> str:
        return self.loss or self.loss_traits.default_loss

    @property
    def description(self) -> str:
        """The overrides that choose this mode, for messages."""
        return f"mode={self.name}" + (f" and mode.processor={self.processor}" if self.has_rounds else "")

    @property
    def has_custom_loss(self) -> bool:
        return any(mark in (self.loss or "") for mark in ":.")


@dataclass
class Teacher:
    # The teacher: a hub id or a folder. It must have the student's tokenizer.
    path: str | None = key(None, used_when=when.TEACHER)
    # The commit or tag of `path` on the hub.
    revision: str | None = key(None, used_when=when.TEACHER_MODEL)
    # Hold the teacher's weights in 4 or 8 bits.
    quantization: str = key("none", choices=("none", "nf4", "int8"), used_when=when.TEACHER_MODEL)
    # In place of `path`: the address of a vLLM server that runs the teacher.
    url: str | None = key(None, may_change_on_resume=True, used_when=when.TEACHER)
    # How many of the likeliest tokens that server gives. All other tokens count as one.
    top_tokens: int = key(20, least=1, used_when=when.TEACHER_SERVER)
    # A column that only the teacher reads, before the question. Without `path` or `url`, the starting model teaches.
    context: str | None = key(None, used_when=when.TEACHER)
    # The weight of the teacher's term, beside that of a reward.
    weight: float = key(1.0, least=0, used_when=when.TEACHER & when.ADVANTAGES)


@dataclass
class Sampling:
    # The most tokens in a completion, or one turn. auto: 512, and 4,096 with a reasoning template, within the context.
    max_new_tokens: int = key(64, least=1, auto=True)
    # Logits are divided by this; 0 takes the likeliest token. auto: 1, and in a chat the model's own setting.
    temperature: float = key(1.0, least=0, auto=True, used_when=when.SAMPLING)
    # Sample from the likeliest tokens that together hold this much probability. auto: as for `temperature`.
    top_p: float = key(1.0, above=0, most=1, auto=True, used_when=when.SAMPLING)
    # Sample from this many of the likeliest tokens; 0 for all. auto: 0, and in a chat the model's own setting.
    top_k: int = key(0, least=0, auto=True, used_when=when.SAMPLING)
    # Sample from tokens with at least this share of the likeliest token's probability. auto: as for `top_k`.
    min_p: float = key(0.0, least=0, most=1, auto=True, used_when=when.SAMPLING)
    # A row of plain text becomes a prompt made of its first tokens. This is the fewest that are taken.
    min_first_tokens: int = key(2, least=1, used_when=when.SCORING)
    # The most tokens that are taken from plain text as a prompt.
    max_first_tokens: int = key(8, least=1, used_when=when.SCORING)
    # The most held-out prompts to sample for. Null: `data.max_eval_examples`, or else 256; in `task=eval`, all.
    eval_prompts: int | None = key(None, least=1, used_when=when.HELD_OUT_SAMPLING)
    # Completions sampled for each held-out prompt.
    eval_samples: int = key(1, least=1, used_when=when.HELD_OUT_SAMPLING)
    # The size of the KV cache, in tokens. It sets memory and speed. Null: what fits half of the free memory.
    batch_tokens: int | None = key(None, least=1, may_change_on_resume=True, used_when=when.NOT_CHAT)
    # What samples the completions: this process, or a vLLM server.
    engine: str = key("builtin", choices=("builtin", "vllm"), used_when=when.BATCH_SAMPLING)
    # The vLLM server's address, such as http://127.0.0.1:8000. Null, with `command`: a free port on this machine.
    url: str | None = key(None, may_change_on_resume=True, used_when=when.SERVER)
    # The run starts and stops the server with this, such as 'vllm serve'. It is never taken from a stored run.
    command: str | None = key(None, may_change_on_resume=True, used_when=when.SERVER)
    # The server shares the trainer's GPU, and sleeps except while it samples.
    colocate: bool = key(False, may_change_on_resume=True, used_when=when.SERVER)
    # Where weights are written for the server, which must see the same path. Null: `run_dir`, or shared memory.
    folder: str | None = key(None, may_change_on_resume=True, used_when=when.SERVER)
    # Seconds for which requests to a busy, sleeping or restarting server are retried.
    patience: float = key(180.0, above=0, may_change_on_resume=True, used_when=when.ANY_SERVER)
    # Send the server full weights with the adapter merged in, for a model whose adapters vLLM cannot load.
    merge_lora: bool = key(False, may_change_on_resume=True, used_when=when.SERVER & when.LORA)
    # Sample the next batch while this one trains, from weights that are one batch older.
    ahead: bool = key(False, used_when=when.SERVER & when.GROUPS)


@dataclass
class Generate:
    # Completions sampled for each row.
    samples: int = key(1, least=1, used_when=when.GENERATING)
    # Write every completion, each row's best by the reward, or its best and worst as a pair.
    keep: str = key("all", choices=("all", "best", "pairs"), used_when=when.GENERATING)


@dataclass
class Agent:
    # Functions that the model may call, as in 'agent.tools=[file.py:name]'. Each needs type hints and a docstring.
    tools: list[str] | None = key(None, used_when=when.AGENTS)
    # A class, as file.py:Class. `reset` starts an episode, `get_reward` scores it, and its other methods are tools.
    environment: str | None = key(None, used_when=when.AGENTS)
    # An MCP server whose tools the model may call: its address, or a command. It is never taken from a stored run.
    mcp: str | None = key(None, used_when=when.AGENTS)
    # Your own agent, as file.py:name. `name(row, base_url)` runs one episode, and returns its reward or None.
    function: str | None = key(None, used_when=when.AGENTS)
    # The most calls of the model in an episode. No tool is run after the last.
    max_turns: int = key(8, least=1, used_when=when.AGENT)
    # Seconds for one call of a tool. A call that takes longer ends its episode as unfinished.
    timeout: float = key(60.0, above=0, may_change_on_resume=True, used_when=when.AGENT)

    def __bool__(self) -> bool:
        return bool(self.tools or self.mcp or self.reads_rows)

    @property
    def reads_rows(self) -> bool:
        """Whether the user's code gets each row, and so may write the prompt and give a reward."""
        return bool(self.environment or self.function)

    @property
    def starts_server(self) -> bool:
        return bool(self.mcp) and not str(self.mcp).startswith(("http://", "https://"))


@dataclass
class Term(metaclass=ABCMeta):  # noqa: B024
    # A sequence-classification model: a hub id or a folder, such as the model/ of `mode=reward`.
    path: str | None = None
    # The commit or tag of `path` on the hub.
    revision: str | None = key(None, used_when=when.MODEL_TERM)
    # The label whose probability is the reward, if the model has several.
    label: str | None = key(None, used_when=when.MODEL_TERM)
    # A Python function, as package.module:name or file.py:name.
    function: str | None = None
    # The column with the answer, or a list of right answers; dots read nested fields. A right completion scores 1.
    column: str | None = None
    # How a completion is compared with the answer: as text or a plain number, or as mathematics, by math-verify.
    equality: str = key("exact", choices=("exact", "math"), used_when=when.ANSWER_TERM)
    # A judge: the address of an OpenAI-compatible server.
    url: str | None = key(None, may_change_on_resume=True)
    # The judge's name on that server.
    model: str | None = key(None, used_when=when.JUDGE_TERM)
    # The judge's grading criteria: the text, or a file that holds it.
    rubric: str | None = key(None, used_when=when.JUDGE_TERM)
    # The environment variable that holds the judge's key. Null: OPENAI_API_KEY for OpenAI's own address, else none.
    api_key_env: str | None = key(None, may_change_on_resume=True, used_when=when.JUDGE_TERM)
    # The reasoning effort of the judge, such as low. Null: the server's default.
    reasoning_effort: str | None = key(None, used_when=when.JUDGE_TERM)
    # This term's weight in the sum.
    weight: float = 1.0


@dataclass
class Reward:
    # The rewards to sum, by name. Presets write here; each has one of `path`, `function`, `column` and `url`.
    terms: dict[str, Term] = key(dict, used_when=when.REWARDS)
    # The reward model's hub id or folder.
    path: str | None = key(None, used_when=when.reward_is("model"))
    # The reward model's commit or tag on the hub.
    revision: str | None = key(None, used_when=when.reward_is("model"))
    # The label whose probability is the reward, if the reward model has several.
    label: str | None = key(None, used_when=when.reward_is("model"))
    # The reward function, as package.module:name or file.py:name.
    function: str | None = key(None, used_when=when.reward_is("function"))
    # The address of the judge's OpenAI-compatible server, which usually ends in /v1.
    url: str | None = key(None, may_change_on_resume=True, used_when=when.reward_is("judge"))
    # The judge's name on that server.
    model: str | None = key(None, used_when=when.reward_is("judge"))
    # The judge's grading criteria: the text, or a file that holds it.
    rubric: str | None = key(None, used_when=when.reward_is("judge"))
    # The environment variable that holds the judge's key.
    api_key_env: str | None = key(None, may_change_on_resume=True, used_when=when.reward_is("judge"))
    # The reasoning effort of the judge, such as low.
    reasoning_effort: str | None = key(None, used_when=when.reward_is("judge"))
    # Seconds to wait for a judge's answer before retrying.
    timeout: float = key(60.0, above=0, may_change_on_resume=True, used_when=when.ANY_JUDGE)
    # The most concurrent requests from each rank to a judge.
    concurrency: int = key(16, least=1, may_change_on_resume=True, used_when=when.ANY_JUDGE)
    # Subtracted from the reward for each token of a completion.
    length_penalty: float = key(0.0, used_when=when.SCORING)
    # Subtracted from the reward of a completion that was cut at `sampling.max_new_tokens`.
    unfinished_penalty: float = key(0.0, used_when=when.SCORING)

    def may_read(self, column: str) -> bool:
        """Whether a term may read this column of a row."""
        return any(term.function or f"{term.column}.".startswith(f"{column}.") for term in self.terms.values())

    def prefix(self, judge: str) -> str:
        """The prefix of the keys that configure this judge."""
        return "reward." if judge == "judge" else f"reward.terms.{judge}."


@dataclass
class Train:
    # Examples in one optimizer step, over all ranks. For `mode=grpo`, prompts.
    batch_size: int = key(8, least=1)
    # Tokens in one forward pass. It sets memory and speed, never the result. Null: chosen for the device.
    micro_tokens: int | None = key(None, least=1, may_change_on_resume=True)
    # Passes over the data, such as 3 or 0.5. auto: 1, and more for a small file.
    epochs: int | float = key(1, above=0, auto=True)
    # Drop an epoch's last batch if it is incomplete.
    drop_last: bool = False
    # Train for exactly this many steps, in place of `epochs`.
    max_steps: int | None = key(None, least=1)
    # The peak learning rate. auto: by the mode, the loss, LoRA, the model's size and the number of steps.
    lr: float = key(1e-5, least=0, auto=True)
    # How the learning rate decays after the warm-up.
    schedule: str = key("linear", choices=("constant", "linear", "cosine"))
    # Steps over which the learning rate rises to its peak.
    warmup_steps: int = key(0, least=0)
    # In place of `warmup_steps`: that share of all steps, rounded up.
    warmup_ratio: float = key(0.0, least=0, below=1)
    # adamw_8bit holds its moments in 8 bits. adamw_bf16 holds weights and moments in bf16, and rounds stochastically.
    optimizer: str = key("adamw", choices=("adamw", "adamw_8bit", "adamw_bf16"))
    # AdamW's decay rates for its two moments.
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    # AdamW's epsilon, which is added to the root of the second moment.
    eps: float = key(1e-8, above=0)
    # AdamW's weight decay, for matrices. Biases and norms do not decay.
    weight_decay: float = key(0.0, least=0)
    # Clip the gradient to this norm; 0 for no clipping.
    max_grad_norm: float = key(1.0, least=0)
    # The precision of matrix products; trained weights keep their dtype. auto: 16 bits where that is faster.
    precision: str = key("auto", choices=("auto", "fp32", "bf16", "fp16"))
    # packed computes each prompt once; padded suits any model. auto: packed if it gives the same scores.
    layout: str = key("auto", choices=("auto", "packed", "padded"), may_change_on_resume=True)
    # Recompute activations in the backward pass, to save memory. auto: where the run would not fit without.
    gradient_checkpointing: bool | int | str = key("auto", choices=("auto", True, False), may_change_on_resume=True)
    # Steps between lines of metrics.jsonl.
    log_every: int = key(1, least=1, may_change_on_resume=True)
    # Steps between evaluations; 0 for before and after training only. auto: 0, or with `keep_best` a tenth of the run.
    eval_every: int = key(0, least=0, may_change_on_resume=True, auto=True, used_when=when.NO_ROUNDS)
    # Steps between checkpoints; 0 saves only when the run is interrupted or a round ends. `mode=grpo` sets 50.
    save_every: int = key(500, least=0, may_change_on_resume=True)
    # How many of the latest checkpoints are kept.
    keep_checkpoints: int = key(2, least=1, may_change_on_resume=True)
    # Keep in best/ the weights of the evaluation with the best `metric`.
    keep_best: bool = False
    # Stop after this many evaluations in a row that do not improve `metric`, and keep the best. Null: never.
    patience: int | None = key(None, least=1)
    # Keep the last weights and the optimizer's state in final/, for `continue_from`. auto: yes, except in a sweep.
    final_state: bool = key(True, may_change_on_resume=True, auto=True)
    # How many held-out prompts the model answers before and after training, for you to read.
    show_replies: int = key(1, least=0, may_change_on_resume=True)
    # Measure how far training moves the model on a few bundled general prompts. It costs two short forward passes.
    measure_drift: bool = key(True, may_change_on_resume=True)

    @property
    def keeps_best(self) -> bool:
        return self.keep_best or self.patience is not None

    def steps(self, per_epoch: int) -> int:
        """The optimizer steps of a run or a round, if one pass over its data has this many."""
        return self.max_steps or math.ceil(round(self.epochs * per_epoch, 9))

    def warmup(self, steps: int) -> int:
        """How many of these steps are the warm-up."""
        return self.warmup_steps or math.ceil(round(self.warmup_ratio * steps, 9))


@dataclass
class Hardware:
    # For `task=plan`: the number of GPUs.
    gpus: int = key(1, least=1, may_change_on_resume=True)
    # For `task=plan`: the kind of GPU, such as h100 or t4. It gives the memory, the precision and a step's time.
    gpu: str | None = key(None, may_change_on_resume=True)
    # For `task=plan`: the memory of each GPU. Null: that of `plan.gpu`, or else plan for this machine.
    gpu_gb: float | None = key(None, above=0, may_change_on_resume=True)


@dataclass
class Wandb:
    # Log to Weights & Biases too. Without a key or a network, online falls back to offline.
    mode: str = key("disabled", choices=("disabled", "online", "offline"), may_change_on_resume=True)
    # The project to log to.
    project: str = key("preftune", may_change_on_resume=True)
    # The team or user that owns the project. Null: your default.
    entity: str | None = key(None, may_change_on_resume=True)


@dataclass
class Hub:
    # The repository on the Hugging Face hub to upload to, as owner/name.
    id: str | None = key(None, may_change_on_resume=True, used_when=when.EXPORT)
    # Whether a repository that the upload creates is private.
    private: bool = key(True, may_change_on_resume=True, used_when=when.UPLOAD)


@dataclass
class Config:
    # What to do.
    task: str = key(
        "train",
        choices=("train", "plan", "inspect", "eval", "generate", "score", "chat", "export", "report", "compare"),
    )
    # The seed of the data order, of mixing and of new weights.
    seed: int = key(0, least=0, below=2**32)
    # Where results go; in a sweep, the root of the jobs' folders. Null: a new folder under outputs/.
    run_dir: str | None = key(None, may_change_on_resume=True)
    # Where tokens and reference scores are kept between runs.
    cache_dir: str = key("${oc.env:XDG_CACHE_HOME,'~/.cache'}/preftune", may_change_on_resume=True)
    # On several ranks, ddp gives each the whole model, and fsdp a shard of it. hsdp shards one copy within each node.
    parallel: str = key("ddp", choices=("ddp", "fsdp", "hsdp"), may_change_on_resume=True)
    # The metric that ranks a sweep's jobs and picks the best model. Null: the held-out reward, loss or accuracy.
    metric: str | None = key(None, may_change_on_resume=True)
    # Which value of `metric` is the best. auto: the lowest of a loss or a KL, and the highest of a reward or a rate.
    metric_best: str = key("auto", choices=("auto", "lowest", "highest"), may_change_on_resume=True)
    # A finished run's folder, to continue training from its end. Keys that are not given keep that run's values.
    continue_from: str | None = key(None, used_when=when.CONTINUING)
    # Modes to train one after another, each from the last one's model, as in 'stages=[sft,dpo]'.
    stages: list[str] | None = None
    # Settings for one of those stages, set as `+stage.dpo.train.lr=1e-6`.
    stage: dict[str, Any] = field(default_factory=dict)
    # More trackers to log to: tensorboard, mlflow or both, as in 'trackers=[tensorboard]'.
    trackers: list[str] | None = key(None, may_change_on_resume=True)
    # Functions to call after each step, as in 'callbacks=[file.py:name]'. Each may add metrics, or stop training.
    callbacks: list[str] | None = key(None, may_change_on_resume=True, used_when=when.TRAINING)
    # Whether trackers also get prompts and completions, beside metrics and settings.
    log_samples: bool = key(False, may_change_on_resume=True)
    # The checkpoint folder to export. Null: the run's best model, else its final one, else its last checkpoint.
    checkpoint: str | None = key(None, used_when=when.EXPORT)
    # The runs that `task=compare` shows, as in 'runs=[outputs/a,outputs/b]'. A sweep's root stands for its jobs.
    runs: list[str] | None = key(None, used_when=when.COMPARING)
    # lm-eval's tasks or tasks' YAML files, as in 'benchmarks=[hellaswag]'. They run before and after training.
    benchmarks: list[str] | None = key(None, may_change_on_resume=True, used_when=when.BENCHMARKS)
    # The most questions of each benchmark's task. Null: all.
    benchmark_limit: int | None = key(None, least=1, used_when=when.BENCHMARKS & when.ANY_BENCHMARK)
    # The objective.
    mode: Mode = field(default_factory=Mode)
    # The datasets, and how they become tokens.
    data: Data = field(default_factory=Data)
    # The policy and its reference.
    model: Model = field(default_factory=Model)
    # The model that `mode=distill` learns from.
    teacher: Teacher = field(default_factory=Teacher)
    # The optimizer and the loop.
    train: Train = field(default_factory=Train)
    # How completions are sampled, in online training and in evaluation.
    sampling: Sampling = field(default_factory=Sampling)
    # What `task=generate` writes.
    generate: Generate = field(default_factory=Generate)
    # The tools, the environment or the agent that episodes of several turns use.
    agent: Agent = field(default_factory=Agent)
    # What scores the sampled completions.
    reward: Reward = field(default_factory=Reward)
    # The hardware to plan for.
    plan: Hardware = field(default_factory=Hardware)
    # Weights & Biases.
    wandb: Wandb = field(default_factory=Wandb)
    # The Hugging Face hub.
    hub: Hub = field(default_factory=Hub)

    # These two are not settings. They record where the values came from, and are not stored.
    auto: Keys = frozenset()  # the `auto` keys that the run has yet to choose
    overridden: Keys = frozenset()  # the keys and groups that the command names

    def __post_init__(self, auto: frozenset[str], overridden: frozenset[str]) -> None:  # type: ignore[override]
        self.auto, self.overridden = auto, overridden

    @property
    def has_reward(self) -> bool:
        return bool(self.reward.terms) or self.agent.reads_rows

    @property
    def samples(self) -> bool:
        """Whether the run is sure to sample completions of its rows."""
        wanted = self.mode.is_online or self.reward.terms or self.agent or self.task == "generate"
        return bool(wanted) and self.task != "score"

    @property
    def learns_from_reward(self) -> bool:
        """A student does so only if it is given a reward, or if its agent's episodes are compared."""
        if not self.mode.has_teacher:
            return self.mode.is_online
        return bool(self.reward.terms) or (self.agent.reads_rows and self.mode.samples > 1)

    @property
    def weighs_samples(self) -> bool:
        """Whether each step has a policy gradient, which must know how its tokens were sampled."""
        return self.mode.samples_each_step and self.learns_from_reward

    @property
    def teaches_itself(self) -> bool:
        return self.mode.has_teacher and not (self.teacher.path or self.teacher.url)

    @property
    def keeps_reference(self) -> bool:
        """Whether every step needs the reference: for a KL term, or as the teacher."""
        return self.mode.samples_each_step and (self.teaches_itself or self.mode.beta > 0)

    @property
    def writes_samples(self) -> bool:
        return self.mode.samples_each_step or (self.task == "eval" and bool(self.agent))

    @property
    def episode_tokens(self) -> int:
        """The tokens that an episode is assumed to add to its prompt. Tools' results count as long as the turns."""
        return self.sampling.max_new_tokens * (2 * self.agent.max_turns - 1 if self.agent else 1)

    @property
    def shards(self) -> bool:
        """Whether several ranks would divide the weights among them."""
        return self.parallel != "ddp"

    @property
    def cache_folder(self) -> Path:
        return Path(os.path.expanduser(self.cache_dir))  # noqa: PTH111  (pathlib raises if ~NAME is not a user)


# For `+data.sources.mine.path=FILE`, OmegaConf first assigns an empty dict to `mine`, which it refuses
# unless a dict counts as a Source. `pipeline.config.conversion` then gives the entry its type and its defaults.
Source.register(dict)
Term.register(dict)
