"""The peak memory of a run, by phase and by part. benchmarks/README.md gives the terms and the errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from conf.schema import Config
from trainers.memory.activations import Pass
from trainers.memory.checkpointing import Checkpointing
from trainers.memory.devices import Device
from trainers.memory.lengths import Lengths, PassSize
from trainers.memory.shapes import ModelShape
from trainers.models.precision import saved_dtype
from trainers.runtime.memory import is_low_memory
from trainers.runtime.moments import moment_bytes
from trainers.runtime.rounding import PIECE

Parts = dict[str, float]  # in bytes

OVERHEAD = "process and allocator"
_PROCESS = {"cpu": 0.6e9, "cuda": 0.8e9, "mps": 0.6e9}  # the libraries, or on a GPU their context and workspaces
_NCCL = 1e9  # its kernels and buffers on each GPU, for one set of groups; assumed, not measured
# Fragmentation, as a fraction of the temporary tensors. It is high only if the heap keeps all freed blocks.
_SLACK, _HEAP_SLACK, _HEAP_SLACK_WITH_ADAPTERS = 0.1, 0.3, 0.8
_PERSISTENT = ("weights", "gradients", "optimizer", "reference", "teacher", "reward model", "files")
_FP32 = 4
_PIECE_BYTES = 24  # the lean optimizers' temporaries, per element of the piece that is being updated
_GRAPHS_PADDING = 1.1
MAX_ROWS = 256  # completions in one pass of the sampler, each of which needs logits over the whole vocabulary
PREFILL_TOKENS = {"cpu": 2048, "gpu": 16384}  # a pass of the sampler admits no further prompt beyond these
STATE_TOKENS = 512  # a completion's recurrent states are budgeted as the KV cache of this many tokens


def _total(parts: Parts) -> float:
    return sum(parts.values())


@dataclass(frozen=True)
class MemorySetting:
    """The memory setting of a run: how it trades time for memory."""

    micro_tokens: int
    checkpointing: Checkpointing = field(default_factory=Checkpointing)


@dataclass(frozen=True)
class SamplingBatch:
    """Completions that are sampled together."""

    prompts: int
    completions: int  # for each prompt
    prompt_tokens: int  # of the longest prompt


@dataclass(frozen=True)
class SamplingBudget:
    """What the built-in sampler may use."""

    tokens: int  # in its KV cache
    copies_weights: bool  # as in trainers/sampling/weights.py


@dataclass(frozen=True)
class Decisions:
    """How a run uses its memory. trainers/memory/choice.py makes them."""

    steps: MemorySetting
    scoring: MemorySetting  # before any step
    graphs: bool  # whether training runs as CUDA graphs
    sampling: SamplingBudget
    keeps_reward: bool = False  # whether the reward models stay on the GPU between their uses


@dataclass(frozen=True)
class Estimate:
    phases: dict[str, Parts]  # on one rank's device
    host: float  # the peak on a GPU's host, from saving the model or from offloading

    @property
    def phase(self) -> str:
        """The phase with the highest peak."""
        return max(self.phases, key=lambda name: _total(self.phases[name]))

    @property
    def parts(self) -> Parts:
        return self.phases[self.phase]

    @property
    def peak(self) -> float:
        return _total(self.parts)

    @property
    def tensors(self) -> float:
        """The peak as PyTorch counts it on a GPU."""
        return max(_total(parts) - parts[OVERHEAD] for parts in self.phases.values())


@dataclass(frozen=True)
class Workload:
    """Everything that a run's memory depends on, except its decisions."""

    config: Config
    model: ModelShape
    device: Device
    lengths: Lengths
    steps: int
    sampling_batches: Sequence[SamplingBatch] = ()
    reference: float = 0  # the bytes of a separately loaded reference
    reward: float = 0  # the bytes of the reward models
    capturable: bool | None = None  # whether a loaded model's passes can be CUDA graphs; None guesses from the shape
    in_fp16: bool = False
    teacher: ModelShape | None = None

    @property
    def sharded(self) -> bool:
        return self.config.shards and self.device.ranks > 1

    @property
    def shards(self) -> int:
        """The ranks that divide one copy of the weights."""
        if not self.sharded:
            return 1
        return self.device.neighbours if self.config.parallel == "hsdp" else self.device.ranks

    def estimate(self, decisions: Decisions) -> Estimate:
        """Every phase of the run."""
        resident, setting = self._between_steps, decisions.steps
        phases = {
            "loading": self._loading(),
            "scoring": self._scoring(decisions.scoring) | resident,
            "steps": self._steps(setting, decisions.graphs),
        }
        # An online run holds the reference beside the policy. Any other run frees it before the policy loads.
        beside = self._reference if self.config.mode.is_online else max(0, self.reference - self.model.weight_bytes)
        if self.config.mode.has_teacher and not self.config.learns_from_reward:  # its evaluation needs no reference
            beside *= self.config.keeps_reference
        phases["scoring"]["reference"] = self._per_rank(beside)
        if self.sampling_batches:
            each = (self._sampling(batch, decisions.sampling) for batch in self.sampling_batches)
            phases["sampling"] = max(each, key=_total) | resident
        if self.device.kind == "cpu":
            phases["saving"] = self._saving()
        elif self.reward:
            phases["rewards"] = {"weights": self._weights, "reward model": self.reward} | resident
        if self.device.kind == "cpu" or decisions.keeps_reward:
            phases = {name: parts | {"reward model": self.reward} for name, parts in phases.items()}
        if self.config.mode.samples_each_step and decisions.graphs:
            for name in phases.keys() & {"sampling", "rewards"}:
                phases[name]["CUDA graphs"] = self._graphs(setting)
        host = max(self.offloaded(setting) * self.device.neighbours, self._saved, self._to_save)
        return Estimate({name: self._with_overhead(parts) for name, parts in phases.items()}, host + self.reward)

    def of_steps(self, setting: MemorySetting, graphs: bool = False, keeps_reward: bool = False) -> Estimate:
        parts = self._steps(setting, graphs) | {"reward model": keeps_reward * self.reward}
        return Estimate({"steps": self._with_overhead(parts)}, self.offloaded(setting))

    def of_scoring(self, setting: MemorySetting) -> Estimate:
        return Estimate({"scoring": self._with_overhead(self._scoring(setting))}, 0)

    @property
    def free_in_steps(self) -> float:
        """What is left for gradients and activations, with room for the reward models."""
        held = self._weights + self._optimizer + self._kept_reference + self._teacher + self.reward
        return self.device.memory - self._process - held

    def with_graphs(self, setting: MemorySetting) -> float:
        """What a step with CUDA graphs takes of `free_in_steps`."""
        return self._graphs(setting) + self._pass(setting, self.step_load(setting)).training()["output head"]

    def _graphs(self, setting: MemorySetting) -> float:
        """The gradients, and the body's activations with their padding."""
        load = self.step_load(setting)
        body = replace(self._pass(setting, load), model=replace(self.model, vocabulary=0))
        return self.model.trained_bytes + _GRAPHS_PADDING * body.training()["activations"]

    def offloaded(self, setting: MemorySetting) -> float:
        return self._pass(setting, self.step_load(setting)).block_inputs if setting.checkpointing.offload else 0

    def floor(self, checkpointing: Checkpointing) -> float:
        """A lower bound on the run's memory, which holds for any kernels and however wrong the other terms are."""
        model, lengths = self.model, self.lengths
        # The system can evict weights that are memory-mapped from their file, and read them again.
        mapped = self.device.kind == "cpu" and model.stored == model.held and not (model.quantized or self.sharded)
        weights = self._per_rank(model.trained_bytes + model.frozen_bytes * (not mapped))
        # Sampled completions may be short. For other examples, half of the longest sequence is counted.
        tokens = min((lengths.prompts + lengths.longest).max(), self.config.data.max_length) / 2
        longest = PassSize(0 if self.config.mode.is_online else tokens, 0, 0, 0, 0)
        kept = self._pass(MemorySetting(1, checkpointing), longest).least()
        weights += self._teacher * (self.device.kind != "cpu")
        return weights + max(self._per_rank(model.trained_bytes) + self._optimizer, kept)

    def _per_rank(self, whole: float) -> float:
        return whole / self.shards

    @property
    def _process(self) -> float:
        device = self.device
        groups = (self.shards > 1) + (device.ranks > self.shards)  # among the shards, and among the copies
        return _PROCESS[device.kind] + _NCCL * groups * (device.kind == "cuda")

    @property
    def _weights(self) -> float:
        return self._per_rank(self.model.weight_bytes)

    @property
    def _optimizer(self) -> float:
        return self._per_rank(sum(moment_bytes(self.config.train.optimizer, size) for size in self.model.trained))

    @property
    def _reference(self) -> float:
        """An online run's reference, unless that is the base of its adapters. By default it has the policy's size."""
        model = self.config.model
        return (self.reference or self.model.weight_bytes) if model.reference or not model.lora.rank else 0

    @property
    def _kept_reference(self) -> float:
        return self._per_rank(self._reference) if self.config.keeps_reference else 0

    @property
    def _teacher(self) -> float:
        return self._per_rank(self.teacher.weight_bytes) if self.teacher else 0

    @property
    def _between_steps(self) -> Parts:
        """What stays in memory besides the weights during sampling and evaluation. A round's optimizer is freed."""
        parts = {"optimizer": self._optimizer, "reference": self._kept_reference, "teacher": self._teacher}
        return parts if self.config.mode.samples_each_step else {}

    @property
    def _saved(self) -> float:
        if self.config.model.lora.rank and self.config.model.save_merged is not True:  # it is merged only if it fits
            return 0
        size = saved_dtype(self.config).itemsize
        return self.model.merge_bytes(size) if self.config.model.lora.rank else self.model.weights * size

    @property
    def _to_save(self) -> float:
        """The trained model on the host. To measure rounding, full fine-tuning also loads the starting model."""
        if self.config.model.lora.rank and self.device.kind != "cpu" and not self.sharded:  # it stays on its device
            return self.model.merge_bytes(saved_dtype(self.config).itemsize, True) * bool(self.config.model.save_merged)
        compares = self.config.model.save_dtype != "fp32" and not self.config.model.lora.rank
        return self.model.weight_bytes * (1 + compares)

    @property
    def _largest_block(self) -> int:
        return max((block.weights for block in self.model.blocks), default=0)

    @property
    def _has_cast_weights(self) -> bool:
        return self.model.held > self.model.precision and not self.config.model.lora.rank

    def _pass(self, setting: MemorySetting, load: PassSize) -> Pass:
        casts = self._has_cast_weights and not self.sharded
        before_ampere = self.device.kind == "cuda" and not self.device.is_ampere
        return Pass(self.model, load, self.device.kind, setting.checkpointing, casts, before_ampere)

    def _rank_tokens(self) -> float:
        """One rank's tokens in the largest step."""
        return self.lengths.largest_step(self.config.train.batch_size, self.model.packed) / self.device.ranks

    def step_load(self, setting: MemorySetting) -> PassSize:
        return self._examples(setting).load(min(setting.micro_tokens, self._rank_tokens()), self.model.packed)

    def _examples(self, setting: MemorySetting) -> Lengths:
        """The units of micro-batches. Only a group of completions can be divided, as each has its own loss."""
        is_divided = self.config.mode.samples_each_step
        return self.lengths.divided(setting.micro_tokens, self.model.packed) if is_divided else self.lengths

    def _gathered(self, *, training: bool) -> float:
        """Temporary full weights: under FSDP the embeddings and two blocks, and otherwise one upcast block."""
        model, block = self.model, self._largest_block
        if not self.sharded:
            return block * model.precision * (1 + training) if model.held < model.precision else 0
        gradients = 2 * model.trained_embedding_weights * model.held
        if not self.config.model.lora.rank:
            gradients += block * (model.precision + _FP32)
        return model.embedding_weights * model.held + 3 * block * model.precision + gradients * training

    def _loading(self) -> Parts:
        model = self.model
        if self.device.kind != "cpu":  # one matrix as it is read, or its fp32 copy for the check of bf16
            widest = max([model.largest_matrix, *(block.expanded for block in model.blocks)])
            copies = max(widest * _FP32, self._gathered(training=False))
            return {"weights": self._weights, "copies": copies}
        converted = model.quantized or model.stored != model.held
        files = model.weights * (model.stored or model.held) if converted else 0
        whole = model.weight_bytes if self.sharded else 0
        return {"weights": self._weights, "files": (files + whole) / (self.device.neighbours if self.sharded else 1)}

    def _scoring(self, setting: MemorySetting) -> Parts:
        packed = self.model.packed
        load = self._examples(setting).load(min(setting.micro_tokens, self.lengths.tokens(packed).sum()), packed)
        keeps_casts = self.device.kind == "cpu" and not (self.sharded or setting.checkpointing.blocks)
        copies = self._sampled_weights if keeps_casts and self._has_cast_weights else self._gathered(training=False)
        return {"weights": self._weights, "copies": copies} | self._pass(setting, load).scoring()

    def _steps(self, setting: MemorySetting, graphs: bool) -> Parts:
        """The larger of a step's two peaks: its backward pass, and its update."""
        model, load = self.model, self.step_load(setting)
        gradients = self._per_rank(sum(model.trained) * _FP32 if self.sharded else model.trained_bytes)
        # With graphs, the gradients are reduced in place.
        buckets = model.trained_bytes if self.device.ranks > 1 and not (self.sharded or graphs) else 0
        temporary = self._pass(setting, load).training()
        piece = _PIECE_BYTES * PIECE["cpu" if self.device.kind == "cpu" else "gpu"]
        piece *= self.config.train.optimizer != "adamw"
        update = {"weights": self._weights, "gradients": gradients + buckets, "optimizer": self._optimizer}
        update |= {"reference": self._kept_reference, "teacher": self._teacher}
        backward = update | {"copies": self._gathered(training=True)} | temporary
        if self.steps == 1:  # the first update creates the moments
            backward["optimizer"] = 0
        if graphs:
            backward["activations"] = self._graphs(setting) - gradients
        elif self.device.ranks == 1 and self._rank_tokens() <= load.tokens and not setting.checkpointing.blocks:
            # If a step has one micro-batch, each block's gradient replaces its activations.
            of_blocks = gradients - model.trained_embedding_weights * model.held
            backward["activations"] = max(0, temporary["activations"] - of_blocks)
        return max(backward, update | {"copies": piece}, key=_total)

    @property
    def free_in_sampling(self) -> float:
        """What is left for the KV cache and for a copy of the weights."""
        device = self.device
        held = self._weights + _total(self._between_steps) + self._sampled_weights + self._logits(MAX_ROWS)
        held += self.reward if device.kind == "cpu" else 0
        return max(0, device.memory - self._process - held)

    @property
    def budget_token(self) -> float:
        """The bytes of one token of a `SamplingBudget`."""
        cached = max(self.cached_token, self._recurrent_states / STATE_TOKENS, 1)
        # `generate` reads all its prompts in one pass.
        return cached if self.model.packed else cached + self._prefill(1, 1)["activations"]

    @property
    def cached_token(self) -> int:
        size = self.model.precision if self.device.kind == "cuda" else _FP32
        return sum(block.keys for block in self.model.blocks) * size

    @property
    def _recurrent_states(self) -> int:
        return sum(block.state for block in self.model.blocks) * _FP32

    @property
    def weight_copy(self) -> int:
        model = self.model
        head = model.vocabulary * model.width * (self.device.kind == "cpu")
        return (sum(block.weights for block in model.blocks) + head) * model.precision

    @property
    def _sampled_weights(self) -> float:
        """The weights that sampling needs beside this rank's own, without the optional copy."""
        model = self.model
        if self.sharded:  # full weights, with the blocks in the compute precision
            return sum(block.weights for block in model.blocks) * model.precision + model.embedding_weights * model.held
        if model.held < model.precision:
            return model.vocabulary * model.width * model.precision
        return model.weights * model.precision if self._has_cast_weights else 0

    def _logits(self, rows: int) -> int:
        return 4 * rows * self.model.vocabulary * _FP32

    def _prefill(self, prompts: int, tokens: int) -> Parts:
        most = PREFILL_TOKENS["cpu" if self.device.kind == "cpu" else "gpu"] + tokens if self.model.packed else math.inf
        load = Lengths.alike(tokens, 0, 1, prompts).load(min(prompts * tokens, most), self.model.packed)
        return Pass(replace(self.model, vocabulary=0), load, self.device.kind, Checkpointing(), False).scoring()

    def slots(self, batch: SamplingBatch, budget: SamplingBudget) -> int:
        """The prompts of a batch that one rank samples from at once."""
        tokens = self.config.sampling.batch_tokens or budget.tokens
        most = min(tokens // self._group_tokens(batch), MAX_ROWS // batch.completions)
        return max(1, min(most, math.ceil(batch.prompts / self.device.ranks)))

    def _group_tokens(self, batch: SamplingBatch) -> int:
        return batch.prompt_tokens + batch.completions * self.config.sampling.max_new_tokens

    def _sampling(self, batch: SamplingBatch, budget: SamplingBudget) -> Parts:
        slots, tokens = self.slots(batch, budget), self._group_tokens(batch)
        cache = slots * (tokens * self.cached_token + batch.completions * self._recurrent_states)
        copies = self._sampled_weights + budget.copies_weights * self.weight_copy
        parts = {"weights": self._weights, "copies": copies, "keys and values": cache}
        return (
            parts | self._prefill(slots, batch.prompt_tokens) | {"output head": self._logits(slots * batch.completions)}
        )

    def _saving(self) -> Parts:
        """The peak of saving on a CPU. The saved model is loaded again, to be compared with the trained one."""
        saved = self._saved
        if self.sharded:
            return {"weights": self._weights, "files": 2 * saved / self.device.neighbours}
        return {"weights": max(self._to_save, saved), "files": saved / self.device.neighbours}

    def _with_overhead(self, parts: Parts) -> Parts:
        temporary = sum(size for name, size in parts.items() if name not in _PERSISTENT)
        slack = _SLACK
        if self.device.kind == "cpu" and not is_low_memory(self.config):
            slack = _HEAP_SLACK_WITH_ADAPTERS if self.config.model.lora.rank else _HEAP_SLACK
        overhead = self._process + slack * temporary
        return {name: size for name, size in parts.items() if size} | {OVERHEAD: overhead}
