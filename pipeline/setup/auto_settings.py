"""Giving the `auto` keys their values, as the model and the data become known. It loads no weights."""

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
from pipeline.setup.memory import DataProfile, Sizer, sizer_of
from pipeline.setup.schedule import lengths_of, steps_per_epoch, total_steps
from trainers.memory.choice import choose
from trainers.models.files import policy_files, run_context
from trainers.models.vocabulary import Vocabulary

_SHORTEST = 1024  # of the lengths that a run chooses, unless its model's context is shorter
_COMPARED = 64  # examples, whose replies show how repetitive the data are
_NAMED_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_NAMED_WIDTHS = ("hidden_size", "d_model")


def settle(config: Config, choices: Choices) -> dict[str, str]:
    """Give each key that is still `auto` its chosen value. Returns the reasons, by key."""
    taken = {key: choice for key, choice in choices.items() if key in config.auto}
    for key, choice in taken.items():
        section, name = key.split(".")
        setattr(getattr(config, section), name, choice.value)
    config.auto -= taken.keys()
    return {key: choice.reason for key, choice in taken.items()}


def _choose(run: Run, choices: Choices) -> None:
    run.summary.chosen = (run.summary.chosen or {}) | settle(run.config, choices) or None


def show_choices(run: Run) -> None:
    if (chosen := run.summary.chosen) and not run.is_dry_run:
        say("Chosen for this run, as they are not given:")
        for key, reason in chosen.items():
            say(f"  {key}={str(attrgetter(key)(run.config)).lower()} ({reason})")


def choose_for_model(run: Run) -> None:
    """Choose the keys that depend on the loss and the model."""
    config, tokenizer = run.config, None
    _choose(run, rules.for_loss(config.mode) if config.task != "inspect" else {})
    samples = config.mode.is_online or bool(config.reward.terms)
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


def choose_held_out(run: Run, view: str) -> None:
    if "data.eval_fraction" in run.config.auto:
        share = held_out_fraction(run.config.data, view)
        reason = "of a source with no evaluation split" if share else "too few prompts to hold any out"
        reason = "to hold out enough of a small file" if share > Data.eval_fraction else reason
        _choose(run, {"data.eval_fraction": Choice(share, reason)})


def shorten_to_fit(run: Run, vocabulary: Vocabulary, train: Corpus) -> bool:
    """Lower a `data.max_length` that the run chose, if its longest examples fit the memory only then."""
    config = run.config
    if "data.max_length" not in (run.summary.chosen or {}) or not len(train):
        return False
    longest, lengths = _longest(config, train), lengths_of(train.table)
    if not (shorter := [length for length in reversed(_round_lengths(config)) if length < longest]):
        return False
    demand = DataProfile.of_steps(config, vocabulary, lengths, 1, 0)
    if config.mode.is_online:
        demand = DataProfile.of_samples(config, vocabulary, lengths.prompts)
    fitting = run.ranks.on_main(lambda: _longest_that_fits(config, sizer_of(run, demand), shorter))
    if fitting in (None, config.data.max_length):
        return False
    _choose_length_again(run, Choice(fitting, "the most that fits the memory"))
    return True


def shorten_to_data(run: Run, corpora: Sequence[Corpus]) -> bool:
    """Lower a chosen `data.max_length` as far as changes no example, as memory and servers are planned by it."""
    config, filled = run.config, [corpus for corpus in corpora if len(corpus)]
    if "data.max_length" not in (run.summary.chosen or {}) or any(any(part.column("truncated")) for part in filled):
        return False
    longest = max((_longest(config, corpus) for corpus in filled), default=0)
    enough = [length for length in _round_lengths(config) if length >= longest]
    if not enough or 2 * longest > config.data.max_length:  # as the parts of a split document are
        return False
    _choose_length_again(run, Choice(enough[0], f"the longest example takes {longest:,} tokens"))
    return True


def _choose_length_again(run: Run, choice: Choice) -> None:
    run.config.auto |= {"data.max_length"}
    _choose(run, {"data.max_length": choice})


def _round_lengths(config: Config) -> list[int]:
    """The powers of two below `data.max_length` that leave room for a prompt and a reply, rising."""
    least = max(_SHORTEST, 2 * _sampled_tokens(config), (config.data.max_prompt_length or 0) + 1)
    powers = (2**power for power in range(config.data.max_length.bit_length()))
    return [length for length in powers if least <= length < config.data.max_length]


def _sampled_tokens(config: Config) -> int:
    samples = config.mode.is_online or config.reward.terms or "sampling.max_new_tokens" not in config.auto
    return config.sampling.max_new_tokens if samples else 0


def _longest(config: Config, corpus: Corpus) -> int:
    """The most tokens in a prompt and one reply, sampled or given."""
    lengths = lengths_of(corpus.table)
    return int((lengths.prompts + np.maximum(lengths.longest, _sampled_tokens(config))).max())


def _longest_that_fits(config: Config, sizer: Sizer, shorter: list[int]) -> int | None:
    try:
        whole = sizer(config)
    except Exception:  # loading says what is wrong, and a model with its own code may load though it cannot be empty
        return None
    for length in (config.data.max_length, *shorter):
        data = replace(config.data, max_length=length)
        workload = replace(whole, config=replace(config, data=data), lengths=whole.lengths.cut(data))
        if workload.of_steps(choose(workload, workload.of_steps)).peak <= workload.device.memory:
            return length
    return None


def choose_for_steps(run: Run, train: Corpus) -> None:
    """Choose what the training examples decide."""
    config, examples = run.config, len(train)
    _choose(run, rules.epochs(config, examples, max(1, steps_per_epoch(config, examples))))
    if config.train.keeps_best and not config.mode.has_rounds:
        every = Choice(max(1, total_steps(config, examples) // 10), "a tenth of the run, to find the best")
        _choose(run, {"train.eval_every": every})
    if "train.lr" in config.auto:
        text = policy_files(config).config().get_text_config()
        width = next(getattr(text, name) for name in _NAMED_WIDTHS if hasattr(text, name))
        width *= 2 if any(getattr(text, name, None) for name in _NAMED_EXPERTS) else 1  # an MoE is large for its width
        replies = [ids for example in train.sample(_COMPARED).examples() for ids in _preferred(example)]
        variety = rules.variety(replies if not config.mode.trains_reward_model else [])  # that model writes nothing
        rate = rules.learning_rate(config, width, total_steps(config, examples), variety)
        _choose(run, {"train.lr": rate})


def _preferred(example: Example) -> list[list[int]]:
    """The tokens of the replies that training raises. A prompt to sample from has none."""
    winners = {chosen for chosen, _ in example.pairs} or range(len(example.responses) * (example.label is not False))
    return [example.responses[at].ids for at in winners]


def note(run: Run, reasons: dict[str, str]) -> None:
    run.summary.chosen = (run.summary.chosen or {}) | reasons or None


def choose_reply_length(config: Config, tokenizer: Tokenizer) -> dict[str, str]:
    return settle(config, {"sampling.max_new_tokens": rules.max_new_tokens(config.data, tokenizer.chat_template)})
