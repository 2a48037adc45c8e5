"""Chooses the values of the `auto` keys, as the model and the data become known. It loads no weights."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np

from conf.schema import Config, Data
from data.corpus.corpus import Corpus
from data.corpus.held_out import held_out_fraction
from data.errors import UserError
from data.examples import Example
from data.tokens.tokenizer import Tokenizer
from pipeline.config import rules
from pipeline.config.checks import length_problems
from pipeline.config.rules import Choice, Choices
from pipeline.process.console import say
from pipeline.runs.run import Run
from pipeline.setup.memory import DataProfile, WorkloadBuilder, workload_builder
from pipeline.setup.schedule import lengths_of, steps_per_epoch, total_steps
from trainers.memory.choice import decide
from trainers.models.context import run_context
from trainers.models.roles import policy_files
from trainers.models.structure import has_experts, width_of
from trainers.models.vocabulary import Vocabulary

_MIN_LENGTH = 1024  # that a run chooses, unless its model's context is shorter
_AGENT_LENGTH = 16384  # the same for an agent, if memory allows, since its tools' results are unknown
_VARIETY_SAMPLE = 64  # the examples whose completions measure how repetitive the data are


def apply_choices(config: Config, choices: Choices) -> dict[str, str]:
    """Give each key that is still `auto` its chosen value. Returns the reasons, by key."""
    taken = {key: choice for key, choice in choices.items() if key in config.auto}
    for key, choice in taken.items():
        section, name = key.split(".")
        setattr(getattr(config, section), name, choice.value)
    config.auto -= taken.keys()
    return {key: choice.reason for key, choice in taken.items()}


def _choose(run: Run, choices: Choices) -> None:
    run.summary.chosen = (run.summary.chosen or {}) | apply_choices(run.config, choices) or None


def show_choices(run: Run) -> None:
    if (chosen := run.summary.chosen) and not run.is_dry_run:
        say("Chosen for this run, as they are not given:")
        for key, reason in chosen.items():
            say(f"  {key}={str(attrgetter(key)(run.config)).lower()} ({reason})")


def choose_for_model(run: Run) -> None:
    """Choose the keys that depend on the loss and the model."""
    config, tokenizer = run.config, None
    _choose(run, rules.for_loss(config.mode) if config.task != "inspect" else {})
    samples = config.samples
    config.data.sources = rules.sources(config)
    if config.task == "plan" or (samples and "sampling.max_new_tokens" in config.auto):
        try:
            tokenizer = policy_files(config).tokenizer()
        except UserError:  # training reports this itself, and a plan assumes the lengths
            return
    if "data.max_length" in config.auto:
        _choose(run, {"data.max_length": rules.max_length(run_context(config))})
    if samples and tokenizer:
        choose_max_new_tokens(run, tokenizer)
    if problems := list(length_problems(config)):
        raise UserError("\n".join(problems))


def choose_max_new_tokens(run: Run, tokenizer: Tokenizer) -> None:
    _choose(run, {"sampling.max_new_tokens": rules.max_new_tokens(run.config.data, tokenizer.chat_template)})


def hold_nothing_out(config: Config) -> None:
    """For a task that reads every row of `data.path`, and no other."""
    config.data.max_eval_examples = 0
    apply_choices(config, {"data.eval_fraction": Choice(0.0, "every row is used")})


def choose_held_out(run: Run, view: str, hidden: str | None = None) -> None:
    if "data.eval_fraction" in run.config.auto:
        share = held_out_fraction(run.config.data, view, hidden)
        reason = "of a source with no evaluation split" if share else "too few prompts to hold any out"
        reason = "to hold out enough of a small file" if share > Data.eval_fraction else reason
        _choose(run, {"data.eval_fraction": Choice(share, reason)})


def shorten_to_fit(run: Run, vocabulary: Vocabulary, train: Corpus) -> bool:
    """Lower a `data.max_length` that the run chose, if the longest examples would otherwise not fit in memory."""
    config = run.config
    if "data.max_length" not in (run.summary.chosen or {}) or not len(train) or config.task == "generate":
        return False
    longest, lengths = _longest(config, train), lengths_of(train.table)
    if not (shorter := [length for length in reversed(_shorter_lengths(config)) if length < longest]):
        return False
    profile = DataProfile.of_steps(config, vocabulary, lengths, 1, 0)
    if config.mode.is_online:
        profile = DataProfile.of_samples(config, vocabulary, lengths.prompts, int(lengths.longest.max()))
    fitting = run.ranks.on_main(lambda: _longest_that_fits(config, workload_builder(run, profile), shorter))
    if fitting in (None, config.data.max_length):
        return False
    _choose_length_again(run, Choice(fitting, "the most that fits the memory"))
    return True


def shorten_to_data(run: Run, corpora: Sequence[Corpus]) -> bool:
    """Lower a chosen `data.max_length` without truncating any example, since it sizes memory and vLLM servers."""
    config, filled = run.config, [corpus for corpus in corpora if len(corpus)]
    if "data.max_length" not in (run.summary.chosen or {}) or any(any(part.column("truncated")) for part in filled):
        return False
    longest = max((_longest(config, corpus) for corpus in filled), default=0)
    longest = max(longest, _AGENT_LENGTH) if config.agent else longest
    enough = [length for length in _shorter_lengths(config) if length >= longest]
    if not enough or 2 * longest > config.data.max_length:  # the parts of a split document are that long
        return False
    _choose_length_again(run, Choice(enough[0], f"the longest example takes {longest:,} tokens"))
    return True


def _choose_length_again(run: Run, choice: Choice) -> None:
    run.config.auto |= {"data.max_length"}
    _choose(run, {"data.max_length": choice})


def _shorter_lengths(config: Config) -> list[int]:
    """The powers of two below `data.max_length` that leave room for a prompt and a completion, ascending."""
    least = max(_MIN_LENGTH, 2 * _sampled_tokens(config), (config.data.max_prompt_length or 0) + 1)
    powers = (2**power for power in range(config.data.max_length.bit_length()))
    return [length for length in powers if least <= length < config.data.max_length]


def _sampled_tokens(config: Config) -> int:
    samples = config.samples or "sampling.max_new_tokens" not in config.auto
    return config.sampling.max_new_tokens if samples else 0


def _longest(config: Config, corpus: Corpus) -> int:
    """The most tokens in a prompt and one completion, sampled or given."""
    lengths = lengths_of(corpus.table)
    sampled = config.episode_tokens if config.agent else _sampled_tokens(config)
    return int((lengths.prompts + np.maximum(lengths.longest, sampled)).max())


def _longest_that_fits(config: Config, make_workload: WorkloadBuilder, shorter: list[int]) -> int | None:
    try:
        full = make_workload(config)
    except Exception:  # loading reports a real fault, and remote code may only fail on the meta device
        return None
    for length in (config.data.max_length, *shorter):
        data = replace(config.data, max_length=length)
        workload = replace(full, config=replace(config, data=data), lengths=full.lengths.cut(data))
        decisions = decide(workload)
        if workload.of_steps(decisions.steps, decisions.graphs).peak <= workload.device.memory:
            return length
    return None


def choose_for_steps(run: Run, train: Corpus) -> None:
    """Choose the keys that depend on the training examples."""
    config, examples = run.config, len(train)
    _choose(run, rules.epochs(config, examples, max(1, steps_per_epoch(config, examples))))
    if config.train.keeps_best and not config.mode.has_rounds:
        every = Choice(max(1, total_steps(config, examples) // 10), "a tenth of the run, to find the best")
        _choose(run, {"train.eval_every": every})
    if "train.lr" in config.auto:
        model = policy_files(config).config()
        width = width_of(model) * (2 if has_experts(model) else 1)  # an MoE is large for its width
        completions = [ids for example in train.sample(_VARIETY_SAMPLE).examples() for ids in _preferred(example)]
        variety = rules.variety([] if config.mode.trains_reward_model else completions)  # that model generates nothing
        rate = rules.learning_rate(config, width, total_steps(config, examples), variety)
        _choose(run, {"train.lr": rate})


def _preferred(example: Example) -> list[list[int]]:
    """The tokens of the completions that training makes more likely. An example that is only a prompt has none."""
    winners = {chosen for chosen, _ in example.pairs} or range(len(example.responses) * (example.label is not False))
    return [example.responses[at].ids for at in winners]
