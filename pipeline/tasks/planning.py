"""`task=plan`: a run's peak memory, its steps, tokens and time, and what would make it fit. It needs no weights."""

import math
from itertools import islice

import numpy as np
import torch

from conf.schema import Config
from data.errors import UserError, first_line
from data.layouts.detection import known_columns
from data.reading.sources import open_source
from pipeline.algorithms.base import make_algorithm
from pipeline.process.console import say, show_table
from pipeline.runs.run import Run
from pipeline.setup.data import prepare_data
from pipeline.setup.fork import Fork
from pipeline.setup.memory import DataProfile, host_warning, workload_builder
from pipeline.setup.schedule import total_steps
from trainers.memory.advice import MARGIN, Advice, advise, is_marginal
from trainers.memory.choice import decide
from trainers.memory.devices import gigabytes
from trainers.memory.estimate import OVERHEAD, Decisions, Estimate, Workload
from trainers.memory.gpus import Gpu, installed_gpu, named_gpu
from trainers.memory.lengths import Lengths
from trainers.models.context import check_context
from trainers.models.precision import precision_name
from trainers.models.roles import policy_files
from trainers.models.tiny import tiny_tokenizer
from trainers.models.vocabulary import Vocabulary
from trainers.training.timing import Timing, estimate_time


def plan(run: Run) -> None:
    gpu = _kind_of_gpu(run)
    profile, assumed = _data_profile(run)
    sizer = workload_builder(run, profile)
    workload = sizer(run.config)
    if (ranks := workload.device.ranks) % workload.shards:
        raise UserError(
            f"parallel=hsdp needs nodes of equal size, which {ranks} GPUs do not give. "
            f"Set plan.gpus={ranks + -ranks % workload.shards}, or parallel=fsdp."
        )
    decisions = decide(workload)
    estimate, device, setting = workload.estimate(decisions), workload.device, decisions.steps
    fits, marginal = bool(estimate.peak <= device.memory), is_marginal(estimate.peak, device.memory)
    advice = advise(workload, sizer) if marginal or not fits else None
    timing = estimate_time(workload, decisions, gpu, profile.examples) if gpu else None
    precision = precision_name(sizer.precision(run.config, policy_files(run.config)))
    run.start()
    run.summary.plan = {
        "device": device.kind,
        "gpu": gpu.title if gpu else None,
        "ranks": device.ranks,
        "precision": precision,
        "memory_gb": _gb(device.memory),
        "peak_gb": _gb(estimate.peak),
        "tensors_gb": _gb(estimate.tensors),
        "host_gb": _gb(estimate.host) if device.kind == "cuda" else None,
        "phase": estimate.phase,
        "parts": {name: _gb(size) for name, size in estimate.parts.items()},
        "phases": {name: _gb(sum(parts.values())) for name, parts in estimate.phases.items()},
        "micro_tokens": setting.micro_tokens,
        "checkpointing": str(setting.checkpointing),
        "cuda_graphs": bool(decisions.graphs),
        "steps": profile.steps,
        "tokens": profile.tokens,
        "step_seconds": round(timing.step_seconds, 5) if timing else None,
        "step_parts": {name: round(seconds, 5) for name, seconds in timing.step.items()} if timing else None,
        "run_seconds": round(timing.run_seconds, 3) if timing else None,
        "fits": fits,
        "marginal": marginal,
        "advice": advice.overrides if advice else [],
        "assumed": assumed,
    }
    if assumed:
        say(assumed)
    _show(workload, profile, decisions, estimate, precision)
    if (data := run.summary.data) and data.train.images:
        say(
            f"The training examples have {data.train.images:,} images, which take {data.train.image_tokens:,} of their "
            "tokens. The estimate counts the vision tower's weights, but not its activations or its time."
        )
    if gpu and timing:
        _show_time(workload, gpu, timing)
    _show_verdict(workload, estimate, fits, advice)


def _kind_of_gpu(run: Run) -> Gpu | None:
    """The one that is named, or else this machine's if the plan is for that and knows it."""
    hardware, device = run.config.plan, run.ranks.device
    if hardware.gpu:
        return named_gpu(hardware.gpu)
    if hardware.gpu_gb or device.type != "cuda":
        return None
    found = torch.cuda.get_device_properties(device)
    return installed_gpu(found.name, found.total_memory)


def _gb(size: float) -> float:
    return round(float(size) / 1e9, 3)


def _data_profile(run: Run) -> tuple[DataProfile, str | None]:
    """The lengths and steps of the data, and a sentence on what was assumed if the model has no tokenizer."""
    config, algorithm = run.config, make_algorithm(run.config)
    files = policy_files(config)
    if "data.max_length" not in config.auto:
        check_context(files, files.config(), config.data.max_length)
    try:
        files.tokenizer()
    except UserError as error:
        profile, examples = _worst_case_profile(config, 2 if algorithm.request.view == "pairs" else 1)
        cause = first_line(error) if files.file("tokenizer_config.json") else f"{files.path} has no tokenizer."
        length = f"data.max_length={config.data.max_length}"
        return profile, f"{cause} So the plan assumes that each row gives one example, and that {examples} {length}."
    return algorithm.plan(run, prepare_data(run, algorithm.request), Fork()), None


def _worst_case_profile(config: Config, completions: int) -> tuple[DataProfile, str]:
    train, data, vocabulary = config.train, config.data, _placeholder_vocabulary(config)
    if config.mode.is_online:
        count = config.mode.prompts if config.mode.has_rounds else _training_rows(config)
        prompts = np.full(max(1, count), data.max_length - config.sampling.max_new_tokens)
        return DataProfile.of_samples(config, vocabulary, prompts), "each prompt and its sample fill"
    steps = total_steps(config, rows := _training_rows(config))
    lengths = Lengths.at_most(data, completions, train.batch_size * min(steps, 1024))
    profile = DataProfile.of_steps(config, vocabulary, lengths, steps, data.min_prompt_length)
    profile.examples = rows
    return profile, "each completion of a pair fills" if completions == 2 else "each fills"


def _placeholder_vocabulary(config: Config) -> Vocabulary:
    """A vocabulary that gives the same weight shapes. A reward model gains a token unless it has a padding token."""
    tokenizer, text = tiny_tokenizer(), policy_files(config).config().get_text_config()
    padding = getattr(text, "pad_token_id", None)
    gains = config.mode.trains_reward_model and padding in (None, *np.ravel(getattr(text, "eos_token_id", ())))
    return Vocabulary(tokenizer, len(tokenizer) - gains, tokenizer.eos_token_id)


def _training_rows(config: Config) -> int:
    data, total = config.data, 0.0
    for source in data.sources.values():
        rows, held_out = open_source(source, known_columns(source.columns))
        share = 1.0 if held_out or data.max_eval_examples == 0 else 1 - data.eval_fraction
        total += share * sum(1 for _ in islice(rows.rows(), data.max_examples and math.ceil(data.max_examples / share)))
    return int(min(total, data.max_examples or total))


def _show(workload: Workload, profile: DataProfile, decisions: Decisions, estimate: Estimate, precision: str) -> None:
    phases, model, device, setting = estimate.phases, workload.model, workload.device, decisions.steps
    found = dict.fromkeys(name for parts in (estimate.parts, *phases.values()) for name in parts)
    names = sorted(found, key=lambda name: name == OVERHEAD)
    sizes = {name: [parts.get(name) for parts in phases.values()] for name in names}
    sizes["peak"] = [sum(parts.values()) for parts in phases.values()]
    rows = [[name, *(size and f"{size / 1e9:,.2f}" for size in row)] for name, row in sizes.items()]
    show_table(f"Memory in GB{', on each rank' if device.ranks > 1 else ''}", ["", *phases], rows)
    say(f"\n{model.weights:,} weights, and {sum(model.trained):,} to train.")
    at_most = "At most " if workload.config.mode.is_online else ""
    largest = int(workload.lengths.tokens().max())
    say(
        f"{at_most}{profile.steps:,} steps, with {profile.tokens:,} tokens in all. The largest example has {largest:,}."
    )
    how = f"{precision}{', CUDA graphs' * bool(decisions.graphs)}, micro-batches of {setting.micro_tokens:,} tokens"
    say(f"Steps use {how} and {setting.checkpointing}.")
    if device.ranks > device.neighbours:
        say(f"The plan is for nodes of {device.neighbours} ranks.")
    if device.kind == "cuda":
        say(host_warning(device, estimate.host) or f"The host needs {gigabytes(estimate.host)} of memory.")


def _show_time(workload: Workload, gpu: Gpu, timing: Timing) -> None:
    step, run, config = _duration(timing.step_seconds), _duration(timing.run_seconds), workload.config
    say(f"\nEstimated time on the {gpu.title}: {step} for a step, and {run} for the run.")
    say(f"A step: {', '.join(f'{name} {seconds / timing.step_seconds:.0%}' for name, seconds in timing.step.items())}.")
    served = "" if workload.sampling_batches else "the server's sampling, "
    online = f"{served}rewards, " if config.mode.is_online else ""
    say(f"That is from counts, not from a measurement. It leaves out loading, {online}evaluation and saving.")


def _duration(seconds: float) -> str:
    """To two digits, as an estimate has no more."""
    unit, size = next((pair for pair in (("h", 3600), ("min", 60), ("s", 1)) if seconds >= pair[1]), ("ms", 1e-3))
    return f"{float(f'{seconds / size:.2g}'):,g} {unit}"


def _show_verdict(workload: Workload, estimate: Estimate, fits: bool, advice: Advice | None) -> None:
    device, verdict, style = workload.device, "does not fit", "bold yellow"
    if marginal := is_marginal(estimate.peak, device.memory):
        verdict = "is marginal on"
    elif fits:
        verdict, style = "fits", "bold green"
    say(f"\nThe peak is {gigabytes(estimate.peak)}, so the run {verdict} {device}.", style)
    if marginal:
        say(f"That leaves under {MARGIN:.0%} of the memory, which is within the estimate's error. It may run out.")
    if advice:
        barely = ", which is marginal," if is_marginal(advice.peak, device.memory) else ""
        say(f"It would need {gigabytes(advice.peak)}{barely} with: {' '.join(advice.overrides)}")
    elif not fits:
        larger = "larger GPUs with plan.gpu_gb" if workload.device.kind == "cuda" else "GPUs with plan.gpu=h100"
        say(f"No settings make it fit. Name a smaller model, or plan for {larger}.")
