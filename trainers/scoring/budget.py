"""Chooses a loaded model's micro-batch size and checkpointing from the estimate in trainers/memory."""

from dataclasses import replace

import torch

from conf.schema import Config
from trainers.distributed.ranks import Ranks
from trainers.memory import choice
from trainers.memory.devices import this_device
from trainers.memory.estimate import Estimate, MemorySetting, SamplingBudget, Workload
from trainers.memory.lengths import Lengths
from trainers.memory.shapes import ModelShape
from trainers.memory.teacher import teacher_shape
from trainers.scoring.captured import can_capture
from trainers.scoring.executor import Executor
from trainers.scoring.scorer import Scorer

_MANY_EXAMPLES = 8192  # examples: enough to fill any micro-batch


def fitted_executor(scorer: Scorer, config: Config, ranks: Ranks, *, trains: bool) -> Executor:
    """An executor that can score the longest pair that the config allows. `fit_to_steps` prepares it for training."""
    workload = _workload(scorer, config, ranks, Lengths.at_most(config.data, 2, _MANY_EXAMPLES), 0)
    setting = _agreed(workload, choice.choose(workload, workload.of_scoring), ranks)
    setting = min(ranks.gather(choice.for_scoring(workload, setting)), key=lambda each: each.micro_tokens)
    executor = Executor(scorer, ranks, setting.micro_tokens, choice.checkpointings(config, workload.device.kind))
    if trains or setting.checkpointing.tile:
        executor.use(setting)
    return executor


def fit_to_steps(
    executor: Executor, config: Config, lengths: Lengths, steps: int, reward_bytes: int = 0
) -> tuple[Estimate, bool]:
    """Give an executor the fastest memory setting with which these steps fit.

    Returns their estimate, and whether the reward models can stay on the device.
    """
    scorer, ranks = executor.scorer, executor.ranks
    workload = _workload(scorer, config, ranks, lengths, steps)
    workload = replace(workload, reward=reward_bytes, capturable=can_capture(scorer) and not executor.is_replicated)
    executor.use(_agreed(workload, choice.for_steps(workload), ranks))
    own = choice.decide(workload, executor.memory_setting)
    executor.may_capture = all(ranks.gather(own.graphs))
    return workload.of_steps(own.steps, executor.may_capture, own.keeps_reward), own.keeps_reward


def sampling_budget(scorer: Scorer, config: Config, ranks: Ranks, reward_bytes: int = 0) -> SamplingBudget:
    workload = _workload(scorer, config, ranks, Lengths.at_most(config.data, 1, 1), 0)
    return choice.sampling_budget(replace(workload, reward=reward_bytes))


def _workload(scorer: Scorer, config: Config, ranks: Ranks, lengths: Lengths, steps: int) -> Workload:
    device = this_device(ranks.device, ranks.size)
    shape = ModelShape.of(scorer.model, scorer.precision, device.kind)
    probed = replace(shape, packed=scorer.packed, tiled_head=bool(scorer.logits))
    in_fp16, teacher = scorer.precision == torch.float16, teacher_shape(config, scorer.precision, device.kind)
    return Workload(config, probed, device, lengths, steps, in_fp16=in_fp16, teacher=teacher)


def _agreed(workload: Workload, setting: MemorySetting, ranks: Ranks) -> MemorySetting:
    """The choice of the rank with the least free memory, because all ranks must make the same passes."""
    order = list(choice.memory_settings(workload.config, workload.device.kind))
    return order[max(ranks.gather(order.index(setting)))]
