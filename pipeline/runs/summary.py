"""summary.json: what a run has done and found. docs/runs.md describes it for users.

A field that is None is not known yet, or does not apply, and is left out of the file.
"""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter

from conf.schema import Mode
from data.migrate import BUILD_VERSION

FORMAT_VERSION = 1
DEFAULTS_VERSION = 2
_WRITTEN_AS_NULL = ("wandb_id", "added_template")

Metrics = dict[str, float]


@dataclass
class SourceSummary:
    rows: int = 0
    examples: int = 0
    dropped: dict[str, int] = field(default_factory=dict)  # rows, by reason
    notes: dict[str, int] = field(default_factory=dict)  # changes to rows that were kept
    layouts: dict[str, list[str]] = field(default_factory=dict)  # with the columns read
    forms: dict[str, int] | None = None  # examples before any mixing, by their prompt: template, transcript or text
    unread_columns: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    revision: str | None = None  # the commit of a hub dataset


@dataclass
class SplitSummary:
    rows: int = 0
    examples: int = 0
    truncated: int = 0
    cut_replies: int = 0  # examples in which a completion was truncated, before any mixing
    dropped: dict[str, int] = field(default_factory=dict)
    repeated: int = 0  # by a weighted mix
    unused: int = 0  # over a limit
    lost_tokens: float = 0.0  # the share of tokens that the length limit has truncated or dropped
    images: int | None = None  # before any mixing
    image_tokens: int | None = None
    sources: dict[str, SourceSummary] = field(default_factory=dict)


@dataclass
class DataSummary:
    train: SplitSummary
    eval: SplitSummary = field(default_factory=SplitSummary)


@dataclass
class LocalInput:
    """A local file or folder that a run was given."""

    path: str  # absolute
    digest: str | None = None  # of a file


@dataclass
class Labels:
    """KTO's class counts, and the weights in use."""

    desirable: int
    undesirable: int
    desirable_weight: float
    undesirable_weight: float


@dataclass
class ReferenceCounts:
    scored: int = 0  # sequences computed for this run
    cached: int = 0  # sequences found on disk


@dataclass
class TermCounts:
    """The samples that one term of the reward was given: those for training, or in `task=eval` all."""

    scored: int = 0
    skipped: dict[str, int] = field(default_factory=dict)  # by reason


@dataclass
class LengthGroup:
    """The held-out pairs whose chosen completion is the longer, or the shorter."""

    pairs: int
    accuracy: float


@dataclass
class AccuracyCount:
    """The sample size behind a held-out accuracy."""

    cases: int
    unit: str  # what a case is: a pair or a labelled completion
    prompts: int
    independent: float  # the effective sample size, for confidence intervals


@dataclass
class Likelier:
    """How many held-out SFT examples, of a sample, have a higher log-probability than before training."""

    likelier: int
    examples: int
    before: list[float]  # their log-probabilities before training


@dataclass
class Work:
    """The optimizer steps' totals."""

    examples: int = 0
    pairs: int = 0
    tokens: int = 0
    seconds: float = 0.0


@dataclass
class Speed:
    examples_per_second: float
    pairs_per_second: float
    tokens_per_second: float
    peak_gpu_gb: float | None = None


@dataclass
class Memory:
    """The micro-batching of the steps, and their peak memory on one rank as estimated before the first."""

    micro_tokens: int
    checkpointing: str
    peak_gb: float
    tensors_gb: float  # without the process itself and the allocator's slack


@dataclass
class Best:
    """The evaluation whose weights `train.keep_best` keeps."""

    step: int
    metric: str
    value: float
    eval: Metrics  # all that this evaluation measured
    later: list[int] = field(default_factory=list)  # the steps of the evaluations after it


@dataclass
class Continued:
    """The finished run that this one continues."""

    folder: str
    step: int  # its last step, after which this run's steps are numbered
    exact: bool  # whether it had a final state; if not, only its saved weights were loaded
    optimizer_steps: int = 0  # the steps behind the inherited optimizer state; 0 for a new optimizer


@dataclass
class RoundSummary:
    """One round of an iterative run. Round 0 is the evaluation before training, and has no counts."""

    round: int
    prompts: int | None = None
    samples: int | None = None
    mastered: int | None = None
    reward: float | None = None  # the mean over its samples
    examples: int | None = None
    steps: int | None = None
    dropped: dict[str, int] | None = None  # prompts that gave no example, and examples that no step took, by reason
    notes: dict[str, int] | None = None
    eval: Metrics = field(default_factory=dict)


@dataclass
class Benchmark:
    value: float
    stderr: float | None = None
    higher_is_better: bool | None = None


@dataclass
class Written:
    """How far `task=generate` or `task=score` has come."""

    rows: int = 0  # that were read
    lines: int = 0
    size: int = 0  # of those lines, in bytes
    digest: str = ""  # of those bytes
    totals: dict[str, float] = field(default_factory=dict)  # from which the means are computed


@dataclass
class Summary:
    format_version: int = FORMAT_VERSION
    status: str = "running"  # or finished, interrupted, failed
    task: str = "train"
    mode: str = "dpo"
    world_size: int = 1
    versions: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)  # fingerprints, which must be the same when the run resumes
    stamps: dict[str, str] | None = None  # `metadata_digest` of each model; if it matches, no weights are read
    revisions: dict[str, str] | None = None  # the commit of each hub model, by the key that names it
    places: dict[str, LocalInput] | None = None  # by the key that names each
    code: dict[str, str] | None = None  # digests of the user's functions, by the key that names each
    wandb_id: str | None = None
    mlflow_id: str | None = None
    added_template: str | None = None  # the chat template, if the run gave the tokenizer one
    added_stops: list[int] | None = None  # the teacher's stop tokens that the student did not have
    build_version: int = BUILD_VERSION  # how `ModelBuilder` builds the run's models
    defaults_version: int = DEFAULTS_VERSION  # of the defaults and the row readers
    date: str | None = None  # the day on which the run began, which a chat template may print
    error: str | None = None
    chosen: dict[str, str] | None = None  # the `auto` keys that the run has chosen, each with its reason
    warnings: list[str] | None = None  # those that affect the result
    data: DataSummary | None = None
    labels: Labels | None = None
    layout: str | None = None  # packed or padded
    adapted: dict[str, int] | None = None  # how many matrices of each name have an adapter
    reference: ReferenceCounts | None = None
    rewards: dict[str, TermCounts] | None = None
    judges: dict[str, list[str]] | None = None  # the addresses that each has had, under which its verdicts are kept
    logged: Metrics | None = None  # by the reward functions, in the last round
    steps: int | None = None
    work: Work | None = None
    speed: Speed | None = None
    memory: Memory | None = None
    eval_before: Metrics | None = None
    eval: Metrics | None = None
    eval_step: int | None = None
    on_training_rows: bool | None = None  # whether task=eval was given the rows that its model trained on
    loss_stderr: float | None = None  # of the held-out loss on a fixed dataset
    benchmarks_before: dict[str, Benchmark] | None = None  # by TASK/METRIC
    benchmarks: dict[str, Benchmark] | None = None
    drift: float | None = None  # the KL from the reference on general prompts, per token
    written: Written | None = None
    best: Best | None = None
    continued: Continued | None = None
    accuracy_counts: dict[str, AccuracyCount] | None = None  # by the metric's name
    chosen_tokens: float | None = None  # the mean length of the held-out chosen or desirable completions
    likelier: Likelier | None = None
    by_length_before: dict[str, LengthGroup] | None = None
    by_length: dict[str, LengthGroup] | None = None
    replies: list[dict[str, str]] | None = None  # each a prompt with two models' completions
    rounds: list[RoundSummary] | None = None
    ended_early: str | None = None  # why the run took fewer steps or rounds than it was given
    inspect: dict[str, Any] | None = None  # the figures of task=inspect
    plan: dict[str, Any] | None = None  # and those of task=plan
    lost_to_rounding: float | None = None  # the share of the learned change that model.save_dtype loses
    outputs: dict[str, int] | None = None  # the size of each output file of a finished run

    @property
    def is_finished(self) -> bool:
        return self.status == "finished"

    @property
    def is_reward_model(self) -> bool:
        return Mode(self.mode).trains_reward_model

    @property
    def first_step(self) -> int:
        """The step of the evaluation before training."""
        return self.continued.step if self.continued else 0

    @property
    def best_is_earlier(self) -> bool:
        """Whether the best weights are not the last step's, which the benchmarks and the drift describe."""
        return bool(self.best and self.best.step != self.steps)

    def updated_by(self, later: "Summary") -> "Summary":
        """This summary, with every field that a later attempt at the same run has recorded so far."""
        return replace(self, **{name: value for name, value in vars(later).items() if value is not None})


def as_json(stored: Any) -> dict[str, Any]:
    """A summary, or a dataclass that holds one, as plain values."""

    def written(items: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in items if value is not None or name in _WRITTEN_AS_NULL}

    return asdict(stored, dict_factory=written)


parse_summary = TypeAdapter(Summary).validate_python
parse_data = TypeAdapter(DataSummary).validate_python
