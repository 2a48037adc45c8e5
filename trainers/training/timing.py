"""The time of a run on a kind of GPU, estimated from counts. benchmarks/README.md gives the terms and the errors."""

import math
from dataclasses import dataclass, replace

import numpy as np

from trainers.losses.objectives import make_objective
from trainers.memory.activations import Pass
from trainers.memory.checkpointing import Checkpointing
from trainers.memory.estimate import Decisions, Workload
from trainers.memory.gpus import Gpu
from trainers.memory.lengths import PassSize
from trainers.memory.shapes import Block
from trainers.runtime.moments import moment_bytes
from trainers.scoring.captured import padded_length

Seconds = dict[str, float]

# Fitted to one H100 and its host.
_OF_PEAK_RATE, _OF_PEAK_BANDWIDTH = 0.75, 0.85
_TOUCHES = 7  # how often a forward and a backward pass move each byte that autograd saves
_RECURRENT_TOUCHES = 20  # the same in a block with a recurrence
_HOST_SECONDS = 6.5e-3  # to launch one block's two passes, or twice that with a convolution or experts
_HOST_WITH_LORA = 1.4  # times as many operations
_DECODE_SECONDS = 0.17e-3  # for one block's small kernels in a pass of sampling
# Assumed.
_ATTENTION_OF_PEAK = 0.4
_NETWORK, _TO_HOST = 50e9, 16e9  # bytes in a second, for one GPU
_FORWARD = 1 / 3  # of the time of both passes
_FP32 = 4


@dataclass(frozen=True)
class Timing:
    step: Seconds  # an average step's, by part
    once: Seconds  # the rest of the run's
    steps: int

    @property
    def step_seconds(self) -> float:
        return sum(self.step.values())

    @property
    def run_seconds(self) -> float:
        return self.steps * self.step_seconds + sum(self.once.values())


def estimate_time(workload: Workload, decisions: Decisions, gpu: Gpu, examples: int | None = None) -> Timing:
    """It leaves out loading, compiling, evaluation, rewards, a server's sampling and saving.

    `examples` is the size of a fixed dataset. The reference scores an example once, however often it is trained on.
    """
    clock, config, mode = _Clock(workload, decisions, gpu), workload.config, workload.config.mode
    step, once = clock.step(), {"capturing": clock.capturing()}
    if mode.samples_each_step:
        step["sampling"] = clock.sampling() / mode.updates
        step["reference"] = clock.scoring(decisions.steps.micro_tokens, 1) / mode.updates if mode.beta else 0
        if mode.has_teacher and not config.teacher.url:
            teacher = _Clock(replace(workload, model=workload.teacher or workload.model), decisions, gpu)
            step["teacher"] = teacher.scoring(decisions.steps.micro_tokens, 1)
    else:
        if mode.has_rounds:
            once = {"capturing": mode.rounds * clock.capturing(), "sampling": mode.rounds * clock.sampling()}
        if make_objective(mode).uses_reference:
            steps, train = workload.steps, config.train
            unseen = min(steps, examples / train.batch_size) if examples else steps / train.epochs
            once["reference"] = clock.scoring(decisions.scoring.micro_tokens, unseen)
    return Timing(_nonzero(step), _nonzero(once), workload.steps)


def _nonzero(parts: Seconds) -> Seconds:
    return {name: float(seconds) for name, seconds in parts.items() if seconds}


class _Clock:
    """Counts one rank's work, and divides it by the GPU's rates."""

    def __init__(self, workload: Workload, decisions: Decisions, gpu: Gpu) -> None:
        self.workload, self.decisions, self.gpu = workload, decisions, gpu
        self.model, self.config, lengths = workload.model, workload.config, workload.lengths
        self.peak = 1e12 * (gpu.fp32_tflops if self.model.precision == _FP32 else gpu.tflops)
        self.bandwidth = 1e9 * gpu.bandwidth * _OF_PEAK_BANDWIDTH
        self.is_full = not self.config.model.lora.rank
        self.host = _HOST_SECONDS * sum(2 if block.convolved or block.routed else 1 for block in self.model.blocks)
        self.host *= 1 if self.is_full else _HOST_WITH_LORA

        tokens, batch = lengths.tokens(self.model.packed), self.config.train.batch_size
        units = batch * (self.config.mode.samples if self.config.mode.samples_each_step else 1)
        busy_ranks = min(workload.device.ranks, units)
        self.load = lengths.average(min(batch, len(tokens)) / busy_ranks, self.model.packed)
        sizes = np.add.reduceat(tokens, np.arange(0, len(tokens), batch)) / busy_ranks
        counts = np.clip(np.ceil(sizes / decisions.steps.micro_tokens), 1, math.ceil(units / busy_ranks))
        self.passes, self.rows = float(counts.mean()), np.ceil(sizes / counts).astype(int).tolist()

    def step(self) -> Seconds:
        checkpointing = self.decisions.steps.checkpointing
        again = checkpointing.blocks + bool(checkpointing.tile)  # further forward passes
        padding = sum(map(padded_length, self.rows)) / sum(self.rows) if self.decisions.graphs else 1
        body, head, attention = self._flops(self.load)
        products = padding * body * (2 + self.is_full + again) + head * (2 + self.is_full)
        attention *= 3.5 + checkpointing.blocks  # its backward pass computes the scores again
        traffic = (padding * self._activations() + self.passes * self._weights()) * (1 + again * _FORWARD)
        parts = {
            "products": (products / _OF_PEAK_RATE + attention / _ATTENTION_OF_PEAK) / self.peak,
            "other traffic": traffic / self.bandwidth,
            "optimizer": self._update() / self.bandwidth,
        }
        launching = 0 if self.decisions.graphs else self.passes * self.host * (1 + again * _FORWARD)
        parts["waiting for the host"] = max(0, launching - sum(parts.values()))
        parts["offloading"] = 2 * self._pass().block_inputs / _TO_HOST * checkpointing.offload
        return parts | {"communication": self._communication()}

    def scoring(self, micro_tokens: int, steps: float) -> float:
        """Forward passes over the examples of so many steps."""
        passes = math.ceil(steps * self.load.tokens / micro_tokens)
        body, head, attention = self._flops(self.load)
        products = ((body + head) / _OF_PEAK_RATE + attention / _ATTENTION_OF_PEAK) / self.peak
        traffic = _FORWARD * (steps * self._activations() + passes * self._weights())
        return max(steps * products + traffic / self.bandwidth, _FORWARD * passes * self.host)

    def capturing(self) -> float:
        """Each padded length is launched once, to be captured."""
        return self.host * len(set(map(padded_length, self.rows[: self.workload.steps]))) * self.decisions.graphs

    def sampling(self) -> float:
        """One batch, in which every completion reaches `sampling.max_new_tokens`. A pass reads all the weights."""
        workload, model, new_tokens = self.workload, self.model, self.config.sampling.max_new_tokens
        if not workload.sampling_batches:
            return 0
        batch, prompt = workload.sampling_batches[0], float(workload.lengths.prompts.mean())
        prompts = math.ceil(batch.prompts / workload.device.ranks)
        passes = new_tokens * math.ceil(prompts / workload.slots(batch, self.decisions.sampling))
        sampled = prompts * batch.completions * new_tokens
        cache = new_tokens * prompts * (prompt + batch.completions * new_tokens / 2) * workload.cached_token
        weights = model.weights * model.precision * (2 if model.quantized else 1)
        body, head, _ = self._flops(PassSize(sampled + prompts * prompt, 0, sampled, 0, 0))
        reading, multiplying = (passes * weights + cache) / self.bandwidth, (body + head) / _OF_PEAK_RATE / self.peak
        launching = _DECODE_SECONDS * len(model.blocks) if model.packed else self.host * _FORWARD
        return max(reading, multiplying) + passes * launching

    def _flops(self, load: PassSize) -> tuple[float, float, float]:
        """Of a forward pass: in the blocks' matrices, in the head, and in causal attention."""
        model = self.model
        body = 2 * load.tokens * sum(_reached(block, model.width) for block in model.blocks)
        attention = 2 * load.cells * sum(block.queries for block in model.blocks)
        return body, 2 * load.scored * model.vocabulary * model.width, attention

    def _pass(self) -> Pass:
        return Pass(self.model, self.load, "cuda", Checkpointing(), casts_weights=False)

    def _activations(self) -> float:
        """The bytes that both passes move for a step's activations and logits."""
        logits = self.load.scored * self.model.vocabulary * _FP32
        touches = ((_RECURRENT_TOUCHES if block.state else _TOUCHES, block) for block in self.model.blocks)
        return sum(count * self._pass().kept(block) for count, block in touches) + 4 * logits

    def _weights(self) -> float:
        """The bytes that a micro-batch moves to read the weights twice, convert them, and add to their gradients."""
        model = self.model
        converts = model.held != model.precision or model.quantized
        return model.weights * model.precision * (2 + 3 * converts) + 2 * model.trained_bytes

    def _update(self) -> float:
        """Weights and moments are read and written. Gradients are zeroed, measured, clipped and read."""
        moments = sum(moment_bytes(self.config.train.optimizer, size) for size in self.model.trained)
        return (2 * moments + 7 * self.model.trained_bytes) / self.workload.shards

    def _communication(self) -> float:
        """Ring collectives, with no overlap. Shards are gathered twice and reduced once for each micro-batch."""
        model, device, shards = self.model, self.workload.device, self.workload.shards

        def ring(size: float, ranks: int, within_node: bool) -> float:
            return size * (ranks - 1) / ranks / min(1e9 * self.gpu.link, math.inf if within_node else _NETWORK)

        gradients = sum(model.trained) * _FP32
        moved = self.passes * (2 * model.weights * model.precision + gradients)
        copies, is_one_node = device.ranks // shards, device.ranks <= device.neighbours
        return ring(moved, shards, shards <= device.neighbours) + ring(2 * gradients / shards, copies, is_one_node)


def _reached(block: Block, width: int) -> float:
    """The weights that one token is multiplied by. It reaches only some of the experts."""
    mixing = width * (2 * block.queries + block.keys + block.convolved + 2 * block.mixed)
    return mixing + (2 + block.gated) * width * block.inner if block.routed else block.weights
