"""The bytes that one pass needs besides the weights: the tensors that autograd saves, and temporary ones.

Each term counts the tensors of the code in trainers/kernels and of transformers' layers. tests/trainers/memory
compares the sums with what a real pass saves.
"""

from dataclasses import dataclass

from trainers.kernels.chunked import MAX_KEYS
from trainers.kernels.delta import CHUNK as DELTA_CHUNK
from trainers.kernels.head import KEPT, tile_width
from trainers.memory.checkpointing import Checkpointing
from trainers.memory.lengths import PassSize
from trainers.memory.shapes import Block, ModelShape

_FP32 = 4


@dataclass(frozen=True)
class Pass:
    """One micro-batch's pass through a model, on one type of device."""

    model: ModelShape
    load: PassSize
    device: str
    checkpointing: Checkpointing
    casts_weights: bool  # whether autocast makes a copy of each matrix, which the backward pass needs
    before_ampere: bool = False  # whether the GPU is that old. Its attention kernel has no grouped keys.

    def training(self) -> dict[str, float]:
        """The parts of the peak, which is either in the head, where the backward pass begins, or in a block."""
        kept, working = (list(map(part, self.model.blocks)) for part in (self.kept, self._working))
        if self.checkpointing.blocks:
            resident = 0 if self.checkpointing.offload else self.block_inputs
            in_block = max(map(sum, zip(kept, working, strict=True)), default=0)
        else:
            resident, in_block = sum(kept), max(working, default=0)
        resident += 2 * self._states + self._masks
        head = self._head(training=True)
        return {"activations": resident + max(0, in_block - head), "output head": head}

    def scoring(self) -> dict[str, float]:
        """The parts of the peak without gradients."""
        each = [self._working(block) + self._attention(block) / 2 + self._mixer(block) for block in self.model.blocks]
        in_block, head = max(each, default=0), self._head(training=False)
        return {"activations": 2 * self._states + self._masks + max(0, in_block - head), "output head": head}

    def kept(self, block: Block) -> float:
        """What autograd saves in a block's forward pass."""
        return self._attention(block) + self._mixer(block) + self._feed_forward(block) + self._copies(block)

    def least(self) -> float:
        """A lower bound for any kernels: the blocks' inputs, and one or two wide tensors for each block."""
        if self.checkpointing.blocks:
            return 0 if self.checkpointing.offload else self.block_inputs
        wide = sum((1 + block.gated) * block.inner for block in self.model.blocks[:-1])
        return self.block_inputs + self.load.tokens * wide * self.model.precision

    @property
    def block_inputs(self) -> float:
        return len(self.model.blocks) * self._states

    @property
    def _stream(self) -> int:
        """The bytes per element of the residual stream."""
        return max(self.model.held, self.model.precision)

    @property
    def _states(self) -> float:
        return self.load.tokens * self.model.width * self._stream

    @property
    def _by_segments(self) -> bool:
        return self.device != "cuda" or self.model.precision == _FP32 or self.model.eager_attention

    @property
    def _masks(self) -> float:
        """The layers share one mask for each completion, or for each padded row."""
        return self.load.masked * self.model.precision if self._by_segments or not self.model.packed else 0

    @property
    def _wide_tokens(self) -> float:
        return min(self.load.tokens, self.checkpointing.tile or self.load.tokens)

    def _attention(self, block: Block) -> float:
        """What attention and the block's norms save."""
        model, load, size = self.model, self.load, self.model.precision
        norms = block.norms * model.width * (self._stream + size)
        if self._stream != size and self.device == "mps":  # unfused projections each save their own cast input
            norms += (2 * bool(block.heads) + block.gated) * model.width * size
        # The backward pass of chunked.py needs neither the gathered keys nor each span's output.
        is_short = self.device == "cpu" and model.packed and not model.eager_attention and load.tokens <= MAX_KEYS
        queries: float = block.queries * (2 + (self._by_segments and model.packed and not is_short))
        if block.head_norms:
            queries += block.queries + block.keys / 2
        eager_attention = model.eager_attention or self.device == "mps"
        repeats_keys = eager_attention or self.before_ampere or (self.device == "cuda" and self._by_segments)
        keys = 2 * block.queries if repeats_keys else block.keys
        weights = load.cells * block.heads * (_FP32 + size) if eager_attention else 0
        return load.tokens * (norms + queries * size) + (load.tokens if is_short else load.keys) * keys * size + weights

    def _feed_forward(self, block: Block) -> float:
        numbers = block.wide * block.inner + 2 * block.routed * self.model.width
        return self._wide_tokens * numbers * self.model.precision

    def _mixer(self, block: Block) -> float:
        tokens = self.load.tokens if block.passes_state else self.load.keys
        around = (3 * block.convolved + 2 * block.mixed) * self.model.precision
        if not (block.state and block.passes_state and self.model.packed):  # transformers' own recurrence
            return tokens * (around + block.scanned * _FP32)
        states = block.state / DELTA_CHUNK
        if self.device == "cpu":
            return tokens * (around + (3 * block.mixed + states) * _FP32)
        if self.device == "cuda" and self.model.precision == 2 and not self.before_ampere:  # fused
            return tokens * around + self.load.chunked * (8 * block.mixed + states) * self.model.precision
        return tokens * around + (tokens + self.load.chunked) / 2 * block.scanned * _FP32

    def _copies(self, block: Block) -> float:
        return (block.weights if self.casts_weights else block.merged) * self.model.precision

    def _working(self, block: Block) -> float:
        """A block's temporaries: the gradients of its widest tensors, and a dequantized or merged matrix."""
        model = self.model
        wide = self._wide_tokens * 3 * block.inner * model.precision
        weights = 2 * self.load.cells * block.heads * _FP32 if model.eager_attention or self.device == "mps" else 0
        attention = self.load.tokens * 3 * block.queries * model.precision + weights
        if not self._by_segments:  # FlashAttention's buffers: an fp32 query gradient, and per-head key gradients
            attention += block.queries * (self.load.tokens * _FP32 + 2 * self.load.keys * model.precision)
        matrix = model.largest_matrix * model.precision * (model.quantized + 2 * bool(block.merged))
        return max(wide, attention) + 2 * self._states + matrix + block.expanded * model.precision

    def _head(self, training: bool) -> float:
        model, load = self.model, self.load
        if not model.vocabulary:
            return 0
        if not model.tiled_head:  # the full logits, their scored rows, and those rows' softmax and gradient
            return (load.tokens + (2 + training) * load.scored) * model.vocabulary * _FP32
        kind = "cpu" if self.device == "cpu" else "gpu"
        columns = min(model.vocabulary, tile_width(max(int(load.scored), 1), kind))
        tile, logits = load.scored * columns * _FP32, load.scored * model.vocabulary * _FP32
        keeps_cast = kind == "gpu" and not self.checkpointing.blocks  # a CPU's is counted with the other copies
        cast = (
            (model.vocabulary if keeps_cast else columns)
            * model.width
            * model.precision
            * (model.held != model.precision)
        )
        rows = load.scored * model.width * (model.precision + _FP32)
        if not training:
            return 2 * tile + cast + rows
        return min(logits, KEPT[kind]) + (2.5 if self.device == "cuda" else 3) * tile + cast + rows
