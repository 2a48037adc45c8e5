"""Prepares a run's data: sources -> examples -> tokens. It loads no weights."""

import math
from dataclasses import replace

from conf.schema import Config
from data.corpus.corpus import Corpus, load_corpora
from data.corpus.prepare import ExampleSpec, without_warnings
from data.corpus.rendering import Rendering
from data.corpus.trials import TrialAdvisor
from data.errors import UserError
from data.tokens.extensions import Extension
from data.tokens.installing import allow_tools, extend_template
from pipeline.process.console import activity, say
from pipeline.runs import migrate
from pipeline.runs.inputs import local_inputs
from pipeline.runs.run import Run
from pipeline.runs.summary import parse_data
from pipeline.setup.auto_settings import (
    choose_for_steps,
    choose_held_out,
    shorten_to_data,
    shorten_to_fit,
    show_choices,
)
from pipeline.setup.run_data import RunData
from pipeline.setup.teacher import follow_teacher
from trainers.models.vocabulary import Vocabulary, load_vocabulary


def vocabulary_of(run: Run) -> Vocabulary:
    """The policy's tokenizer, with what it takes from a teacher."""
    vocabulary = load_vocabulary(run.config)
    if run.config.mode.has_teacher:
        follow_teacher(run, vocabulary)
    return vocabulary


def rendering_of(run: Run, vocabulary: Vocabulary) -> Rendering:
    return Rendering(vocabulary.tokenizer, run.config.data, vocabulary.stops, run.today)


def prepare_data(run: Run, spec: ExampleSpec, vocabulary: Vocabulary | None = None) -> RunData:
    """Load the tokenizer, unless it is given, and prepare the examples.

    All ranks call this: one on each file system prepares, and the rest wait.
    """
    config = run.config
    vocabulary = vocabulary or vocabulary_of(run)
    rendering, own_template = rendering_of(run, vocabulary), vocabulary.tokenizer.chat_template
    spec = replace(spec, tools=run.agent.listed) if run.agent else spec
    # An evaluation takes nothing from the training rows but the ratio of their labels.
    training = config.task != "eval" or (config.mode.balance and spec.view == "labels")
    choose_held_out(run, spec.view, spec.hidden)
    digests = migrate.data_digests(run.summary, list(config.data.sources))
    train, held_out = _load_splits(config, rendering, spec, training=training, digests=digests)
    if shorten_to_fit(run, vocabulary, train):
        train, held_out = _load_splits(config, rendering, spec, training=training)
    # A limit may have left out examples that the shorter length truncates, and the digests cover those too.
    if shorten_to_data(run, (train, held_out)) and any(part.summary()["unused"] for part in (train, held_out)):
        with without_warnings():
            train, held_out = _load_splits(config, rendering, spec, training=training)
    if len(set(run.ranks.gather((train.fingerprint(), held_out.fingerprint())))) > 1:
        raise UserError("The ranks prepared different examples. Give every machine the same data and tokenizer.")
    for side, corpus, words in (("train", train, "training"), ("eval", held_out, "held-out")):
        for name, stats in corpus.source_stats.items():
            key, path = f"data.sources.{name}", config.data.sources[name].path
            run.record_input(f"{key}.{side}", stats.digest, f"The {words} data of {key} ({path})")
    run.raise_if_finished()
    vocabulary.has_images = bool(train.images or held_out.images)
    if vocabulary.has_images and config.samples and config.sampling.engine == "vllm":
        raise UserError("The data have images, which cannot be sent to a vLLM server. Set sampling.engine=builtin.")
    if vocabulary.has_images and config.teacher.url:
        raise UserError("The data have images, which cannot be sent to teacher.url. Set teacher.path instead.")
    if parent := run.parent:  # the model has learned that run's extensions of the template
        extend_template(vocabulary.tokenizer, Extension.of(parent.summary.added_template))
    if run.agent:
        allow_tools(vocabulary.tokenizer)
    template = vocabulary.tokenizer.chat_template
    is_added = config.data.template or template != own_template or not vocabulary.has_own_template
    run.summary.added_template = template if is_added else None
    run.summary.data = parse_data({"train": train.summary(), "eval": held_out.summary()})
    trained = f"{len(train):,} training and " if training else ""
    measured = f"{len(held_out):,} {'examples' if run.summary.on_training_rows else 'held-out examples'}"
    counts = f"{len(train):,} prompts" if config.task == "generate" else trained + measured
    counts += f" with {train.images + held_out.images:,} images" * vocabulary.has_images
    say(f"Data: {counts} from {', '.join(config.data.sources)}.")
    if config.task in ("train", "eval"):
        run.summary.places = run.ranks.on_main(lambda: local_inputs(config))
    if config.task in ("train", "plan"):
        choose_for_steps(run, train)
    show_choices(run)
    return RunData(vocabulary, rendering, train, held_out)


def held_out_view(config: Config, data: RunData, view: str) -> Corpus | None:
    """The held-out rows as pairs, labels or targets, from the sources whose layouts hold those."""
    stats = data.held_out.source_stats
    sources = {name: config.data.sources[name] for name in stats if view in stats[name].offers}
    if not sources:
        return None
    # Only the prompts are trained on, so unusable completions must not stop the run.
    rendering = data.rendering.with_settings(sources=sources, max_dropped=1.0)
    return _load_splits(config, rendering, ExampleSpec(view), training=False)[1]


def prompt_spec(config: Config) -> ExampleSpec:
    """Prompts to sample from. Where some rows are trained on their own completion, each has that too."""
    sampling, share = config.sampling, config.mode.on_policy
    spec = ExampleSpec("prompts", reserve=sampling.max_new_tokens * (share > 0), hidden=config.teacher.context)
    if share < 1:
        return replace(spec, view="targets", keeps_rows=True)
    return replace(spec, first_tokens=(sampling.min_first_tokens, sampling.max_first_tokens))


@activity("Preparing the data")
def _load_splits(
    config: Config,
    rendering: Rendering,
    spec: ExampleSpec,
    *,
    training: bool,
    digests: dict[tuple[str, str], str] | None = None,
) -> tuple[Corpus, Corpus]:
    """The training and the held-out examples."""
    spec = replace(spec, all_rows=config.task == "eval" and not config.data.eval_fraction)
    given = (rendering.settings, rendering.tokenizer, spec, config.seed, config.cache_folder)
    reads = (lambda column: True) if config.agent.reads_rows else config.reward.may_read
    trial = _trial_advisor(config) if training else None
    return load_corpora(
        *given, rendering.stops, rendering.today, training=training, trial=trial, reward_reads=reads, pinned=digests
    )


def _trial_advisor(config: Config) -> TrialAdvisor | None:
    """An advisor for quick trials, if the settings limit the number of examples that the run trains on."""
    mode, train = config.mode, config.train
    if config.task == "train" and mode.has_rounds:
        return TrialAdvisor(mode.rounds * mode.prompts, config.data)
    if config.task == "train" and train.max_steps:
        return TrialAdvisor(math.ceil(train.max_steps / mode.updates) * train.batch_size, config.data)
    return None
