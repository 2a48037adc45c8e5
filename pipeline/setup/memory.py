"""Estimates a run's memory, refuses a run that cannot fit its device, and chooses the micro-batch size."""

import logging
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Self

import numpy as np
import torch

from conf.schema import Config, Hardware, Lora
from data.errors import UserError
from pipeline.config.rules import sampled_prompts
from pipeline.process.console import say
from pipeline.runs.run import Run
from pipeline.runs.summary import Memory
from pipeline.setup.run_data import RunData
from pipeline.setup.schedule import Schedule, lengths_of, round_examples, total_steps
from trainers.memory.advice import advise
from trainers.memory.choice import checkpointings, estimate_run, memory_settings
from trainers.memory.devices import Device, gigabytes, named_gpus, this_device
from trainers.memory.estimate import SamplingBatch, Workload
from trainers.memory.gpus import named_gpu
from trainers.memory.lengths import Lengths
from trainers.memory.shapes import ModelShape
from trainers.memory.teacher import teacher_shape
from trainers.models.builder import BUILD_VERSION, ModelBuilder
from trainers.models.files import ModelFiles
from trainers.models.precision import compute_precision, trained_dtype
from trainers.models.roles import policy_files, reference_files
from trainers.models.structure import is_reward_model
from trainers.models.vocabulary import Vocabulary
from trainers.rewards.rewards import Rewards
from trainers.scoring.budget import fit_to_steps
from trainers.scoring.executor import Executor

log = logging.getLogger("preftune")


@dataclass
class DataProfile:
    """The sizes of a run's data, from which its memory is estimated."""

    vocabulary: Vocabulary
    lengths: Lengths
    steps: int
    tokens: int  # of all steps, counting each prompt once
    sampling: list[SamplingBatch]  # for training and for evaluation
    examples: int | None = None  # of a fixed dataset

    @classmethod
    def of_steps(cls, config: Config, vocabulary: Vocabulary, lengths: Lengths, steps: int, shown: int) -> Self:
        """`shown` is the length of the longest prompt of `train.show_replies`, or 0 if there is none."""
        count = config.train.show_replies if not config.mode.trains_reward_model else 0
        tokens = round(steps * config.train.batch_size * lengths.tokens().mean())
        return cls(vocabulary, lengths, steps, tokens, [SamplingBatch(count, 1, shown)] if count and shown else [])

    @classmethod
    def of_schedule(cls, schedule: Schedule, data: RunData) -> Self:
        examples = data.held_out.examples(schedule.config.train.show_replies)
        shown = max((len(example.prompt) for example in examples), default=0)
        profile = cls.of_steps(schedule.config, data.vocabulary, schedule.lengths(), schedule.steps, shown)
        return replace(profile, examples=len(schedule.table))

    @classmethod
    def of_samples(cls, config: Config, vocabulary: Vocabulary, prompts: np.ndarray, given: int = 0) -> Self:
        """From the lengths of all prompts. Every sample is assumed to reach `sampling.max_new_tokens`.

        `given` is the length of the longest completion that the rows bring themselves.
        """
        mode, steps = config.mode, total_steps(config, len(prompts))
        batch_size, sampled, per_example = config.train.batch_size, config.train.batch_size, mode.samples
        if not mode.samples_each_step:
            batch_size, sampled = min(batch_size, round_examples(config, len(prompts))), min(mode.prompts, len(prompts))
            per_example = {"iter_dpo": 2, "ranked": mode.samples}.get(mode.processor, 1)
        lengths = Lengths.of_groups(prompts, max(config.episode_tokens * (mode.on_policy > 0), given), per_example)
        lengths = lengths.cut(config.data) if config.agent or given else lengths
        tokens = round(steps * batch_size * lengths.tokens().mean())
        return cls(vocabulary, lengths, steps, tokens, [SamplingBatch(sampled, mode.samples, int(prompts.max()))])

    @classmethod
    def of_prompts(cls, config: Config, data: RunData) -> Self:
        lengths = lengths_of(data.train.table)
        profile = cls.of_samples(config, data.vocabulary, lengths.prompts, int(lengths.longest.max()))
        limit = sampled_prompts(config, takes_all=config.task == "eval")
        if count := min(len(data.held_out), limit or len(data.held_out)):
            longest = int(lengths_of(data.held_out.table).prompts.max())
            profile.sampling.append(SamplingBatch(count, config.sampling.eval_samples, longest))
        return profile


@dataclass
class WorkloadBuilder:
    """Builds the workload of these data under any config. It builds each model once, without reading weights."""

    profile: DataProfile
    device: Device
    torch_device: torch.device | None  # it decides `train.precision=auto`; None stands for the GPU of `device`
    version: int = BUILD_VERSION
    pinned: str | None = None  # the precision that a resumed run has used so far
    _shapes: dict[str, ModelShape] = field(default_factory=dict)

    def __call__(self, config: Config) -> Workload:
        policy, profile = self._shape(config, policy_files(config), config.model.lora), self.profile
        reference = 0.0
        if config.model.reference or (config.mode.is_online and not config.model.lora.rank):
            reference = self._shape(config, reference_files(config), Lora()).weight_bytes
        reward = reward_bytes(config, self.precision(config))
        # A sharded run on a fixed dataset generates no example completions.
        samples_here = config.sampling.engine == "builtin" if config.mode.is_online else not config.shards
        sampling = profile.sampling if samples_here and config.mode.on_policy else []
        workload = Workload(config, policy, self.device, profile.lengths, profile.steps, sampling, reference, reward)
        precision = self.precision(config, policy_files(config))
        teacher = teacher_shape(config, precision, self.device.kind)
        return replace(workload, in_fp16=precision == torch.float16, teacher=teacher)

    def precision(self, config: Config, files: ModelFiles | None = None) -> torch.dtype:
        if self.torch_device is not None:
            return compute_precision(config, self.torch_device, files, self.pinned if files else None)
        if config.train.precision == "bf16" and not self.device.is_ampere:
            raise UserError(f"plan.gpu={config.plan.gpu} has no bf16 products. Set train.precision=auto.")
        auto = "bf16" if self.device.is_ampere else "fp16" if trained_dtype(config) == torch.float32 else "fp32"
        return compute_precision(config, torch.device("cpu"), files, auto)  # with that given, any device would do

    def _shape(self, config: Config, files: ModelFiles, lora: Lora) -> ModelShape:
        vocabulary = self.profile.vocabulary
        if files != policy_files(config):  # a reference may have a smaller vocabulary, which is then resized
            vocabulary = replace(vocabulary, size=1)
        builder = ModelBuilder(config, files, vocabulary, lora, self.precision(config, files), self.version)
        key = repr((files, lora, config.model, config.parallel, config.train.optimizer, builder.precision))
        if key not in self._shapes:
            self._shapes[key] = ModelShape.unloaded(builder, self.device.kind)
        return replace(self._shapes[key], packed=config.train.layout != "padded")


def reward_bytes(config: Config, precision: torch.dtype) -> int:
    """The weights of the reward terms' models, as they compute."""
    terms, trust = config.reward.terms.values(), config.model.trust_remote_code
    models = [ModelFiles(str(term.path), "The reward model", term.revision, trust) for term in terms if term.path]
    return sum(_classifier_bytes(files, files.config().to_json_string(), precision) for files in models)


@cache
def _classifier_bytes(files: ModelFiles, settings: str, precision: torch.dtype) -> int:
    """The model's `settings` are part of the cache's key, as its folder may be written anew."""
    with torch.device("meta"):
        model = files.base().weights(precision, "SequenceClassification", empty=True)
    return model.num_parameters() * (precision if is_reward_model(model) else torch.float32).itemsize


def workload_builder(run: Run, profile: DataProfile) -> WorkloadBuilder:
    """A builder for the GPUs that `task=plan` names, or else for this machine."""
    hardware = run.config.plan if run.config.task == "plan" else Hardware()
    if hardware.gpu:
        gpu = named_gpu(hardware.gpu)
        return WorkloadBuilder(profile, named_gpus(hardware.gpus, hardware.gpu_gb or gpu.gb, gpu.is_ampere), None)
    if hardware.gpu_gb:
        return WorkloadBuilder(profile, named_gpus(hardware.gpus, hardware.gpu_gb), None)
    device = this_device(run.ranks.device, max(hardware.gpus, run.ranks.size))
    pinned = run.summary.inputs.get("train.precision")
    return WorkloadBuilder(profile, device, run.ranks.device, run.summary.build_version, pinned)


def require_memory(run: Run, profile: DataProfile) -> None:
    """Refuse a run that cannot fit, and warn of one that probably does not. It loads no weights."""
    make_workload = workload_builder(run, profile)
    try:
        if run.config.model.lora.rank and _fits_without_lora(run.config, make_workload):
            return
        workload, device = make_workload(run.config), make_workload.device
    except Exception:  # loading reports a real fault, and remote code may only fail on the meta device
        return
    estimate = estimate_run(workload)
    if warning := host_warning(device, estimate.host):
        log.warning(warning)
    floor = workload.floor(checkpointings(run.config, device.kind)[-1])
    if max(floor, estimate.peak) <= device.memory:
        return
    advice = advise(workload, make_workload)
    remedy = "Name a smaller model, or add task=plan run_dir=null plan.gpu=h100 to see what GPUs it would take."
    if advice:
        remedy = f"It would need {gigabytes(advice.peak)} with: {' '.join(advice.overrides)}"
    needs = f"about {gigabytes(estimate.peak)} of memory"
    if floor > device.limit:
        raise UserError(f"This run does not fit {device}: it needs {needs}, and at least {gigabytes(floor)}.\n{remedy}")
    log.warning(f"This run may not fit {device}: it needs {needs} for its {estimate.phase}. {remedy}")


def _fits_without_lora(config: Config, make_workload: WorkloadBuilder) -> bool:
    """Whether full fine-tuning would fit in half the memory. That saves the half second of building adapters."""
    workload = make_workload(replace(config, model=replace(config.model, lora=Lora(), quantization="none")))
    estimate, device = estimate_run(workload), make_workload.device
    return 2 * estimate.peak <= device.memory and not host_warning(device, estimate.host)


def host_warning(device: Device, needed: float) -> str | None:
    """The warning to give if a GPU's host has too little memory for saving or for offloading."""
    if device.kind != "cuda" or device.host is None or needed <= device.host * device.neighbours:
        return None
    return (
        f"The host has {gigabytes(device.host * device.neighbours)} of memory, and saving the model or offloading "
        f"takes about {gigabytes(needed)} of it. With LoRA, model.save_merged=false saves the adapter alone."
    )


def choose_micro_batching(
    run: Run, executor: Executor, config: Config, lengths: Lengths, steps: int, rewards: Rewards | None = None
) -> None:
    """Choose the micro-batch and the checkpointing for these steps, and report them if memory was the limit.

    The models of the steps' `rewards` stay on the GPU from now on if there is room for them.
    """
    device = run.ranks.device
    kind = this_device(device, run.ranks.size).kind
    reward = reward_bytes(run.config, compute_precision(run.config, device)) if kind == "cuda" else 0
    estimate, keeps_reward = fit_to_steps(executor, config, lengths, steps, reward)
    if rewards and keeps_reward:
        rewards.keep_on_device(True)
        executor.spare_memory["a reward model on the GPU"] = partial(rewards.keep_on_device, False)
    chosen = executor.memory_setting
    if chosen != next(memory_settings(run.config, kind)):
        say(f"To fit the memory, steps use micro-batches of {chosen.micro_tokens:,} tokens and {chosen.checkpointing}.")
    sizes = (round(size / 1e9, 3) for size in (estimate.peak, estimate.tensors))
    run.summary.memory = Memory(chosen.micro_tokens, str(chosen.checkpointing), *sizes)


def record_micro_batching(run: Run, executor: Executor) -> None:
    """Update the summary, since running out of memory may have changed the micro-batch size or checkpointing."""
    if memory := run.summary.memory:
        memory.micro_tokens, memory.checkpointing = executor.micro_tokens, str(executor.checkpointing)
