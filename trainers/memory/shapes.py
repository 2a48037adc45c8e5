"""The sizes that a model's memory depends on, read from its layers. The model may be empty."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from trainers.kernels.delta import CHUNK as DELTA_CHUNK
from trainers.kernels.mixers import owns_convolution
from trainers.models.adapters import unwrap_peft
from trainers.models.blockwise import merges_by_block
from trainers.models.builder import ModelBuilder
from trainers.models.quantization import BITSANDBYTES, NONE, bytes_per_weight, quantized_layers, quantized_stacks
from trainers.models.quantized_experts import stacks_of
from trainers.models.quantized_linear import is_quantized, weight_count
from trainers.models.structure import blocks, feed_forward, is_reward_model
from trainers.patches.faster import faster_forward
from trainers.patches.fusing import fused_forward

log = logging.getLogger("preftune")

_USUAL_HEAD = 64
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k")


@dataclass(frozen=True)
class Block:
    """One transformer block. Widths are in elements per token."""

    weights: int  # the number of parameters
    norms: int  # the number of norms over the hidden size
    heads: int
    queries: int
    keys: int  # the width of the keys plus that of the values
    head_norms: bool
    inner: float  # the feed-forward width, summed over the experts that a token is routed to
    gated: bool
    wide: int  # how many tensors of that width the backward pass needs
    routed: int  # the number of experts that a token is routed to
    convolved: int  # the channels of a convolution or recurrent layer
    mixed: int  # the width of that layer's output, before its projection
    state: int  # the size of that layer's recurrent state
    scanned: float  # the fp32 elements that transformers' own recurrence saves
    passes_state: bool  # whether that layer runs once on a packed row
    merged: int  # the parameters of stacked experts into which peft merges an adapter in each pass
    expanded: int = 0  # the elements of quantized experts during their call: dequantized, merged, and as gradients


@dataclass(frozen=True)
class ModelShape:
    width: int
    vocabulary: int  # 0 for a reward model
    blocks: tuple[Block, ...]
    precision: int  # bytes per element in a matrix product
    held: int  # bytes per element of the embeddings, and so of most weights
    weights: int  # the number of parameters, without adapters
    frozen_bytes: float
    trained: tuple[int, ...]  # the size of each trained weight
    trained_bytes: float
    embedding_weights: int  # including the head, and everything else outside the blocks
    trained_embedding_weights: int
    largest_matrix: int
    quantized: bool
    eager_attention: bool  # whether attention has a soft cap or sinks, counted as if without FlexAttention
    tiled_head: bool
    packed: bool = True
    stored: int | None = None  # bytes per element in the model's files, if its config says
    largest_table: int = 0  # the largest weight outside the blocks

    @classmethod
    def of(
        cls, model: PreTrainedModel, precision: torch.dtype, device: str, quantized: str = NONE, experts: bool = False
    ) -> "ModelShape":
        """An empty model's linear layers, and with `experts` its stacked experts, will load in `quantized`."""
        stacks = {model.get_parameter(name) for name in quantized_stacks(model)} if experts else set()
        text, layers = model.config.get_text_config(), blocks(model)
        embeddings, weights = model.get_input_embeddings().weight, list(model.parameters())
        trained = [weight for weight in weights if weight.requires_grad]
        adapters = [weight for name, weight in model.named_parameters() if "lora_" in name]
        inside = {weight for block in layers for weight in block.parameters()}
        outside = [weight for weight in weights if weight not in inside]
        sizes = [size for block in layers for _, size, _ in _matrices(block)]
        sinks = any(hasattr(layer, "sinks") for block in layers for layer in block.children())
        return cls(
            width=embeddings.shape[1],
            vocabulary=0 if is_reward_model(model) else embeddings.shape[0],
            blocks=tuple(
                _block(block, text, embeddings.shape[1], torch.device(device), precision, stacks) for block in layers
            ),
            precision=precision.itemsize,
            held=embeddings.element_size(),
            weights=weight_count(model) - sum(weight.numel() for weight in adapters),
            frozen_bytes=_frozen_bytes(model, quantized, stacks),
            trained=tuple(weight.numel() for weight in trained),
            trained_bytes=sum(weight.nbytes for weight in trained),
            embedding_weights=sum(weight.numel() for weight in outside),
            trained_embedding_weights=sum(weight.numel() for weight in outside if weight.requires_grad),
            largest_matrix=max(sizes, default=0),
            largest_table=max(weight.numel() for weight in outside),
            quantized=quantized != NONE or is_quantized(model),
            eager_attention=sinks or bool(getattr(text, "attn_logit_softcapping", None)),
            tiled_head=isinstance(model.get_output_embeddings(), nn.Linear),
        )

    @classmethod
    def unloaded(cls, builder: ModelBuilder, device: str) -> "ModelShape":
        """The shape of the model that a builder would load, assuming that it supports the packed layout."""
        with torch.device("meta"), no_init_weights(), _without_warnings():  # the real load warns
            model = unwrap_peft(builder.build(empty=True))
        stored = builder.files.config().dtype
        dequantized = builder.config.shards and builder.weight_format in BITSANDBYTES  # to be sharded
        kind = NONE if dequantized else builder.weight_format
        return replace(
            cls.of(model, builder.precision, device, kind, kind != NONE and builder.quantizes_experts),
            stored=stored.itemsize if isinstance(stored, torch.dtype) else None,
        )

    @property
    def weight_bytes(self) -> float:
        return self.frozen_bytes + self.trained_bytes

    def merge_bytes(self, itemsize: int, from_gpu: bool = False) -> int:
        """The host memory that merging LoRA takes, beside the model itself. `itemsize` is that of the saved type.

        By block, the host holds the remainder in fp32, and either a second copy of one of its matrices, or a block
        three times: before, after, and the change or the stored form. A copy from a GPU is a fourth.
        """
        if not merges_by_block(self.weights):
            return itemsize * self.weights
        block = max((block.weights for block in self.blocks), default=0)
        return 4 * (self.embedding_weights + max(self.largest_table, (3 + from_gpu) * block))


@contextmanager
def _without_warnings() -> Iterator[None]:
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before


def _frozen_bytes(model: PreTrainedModel, quantized: str, stacks: set[nn.Parameter]) -> float:
    layers = quantized_layers(model).values() if quantized != NONE else ()
    matrices = stacks | {weight for layer in layers for weight in layer.parameters(recurse=False) if weight.ndim == 2}
    frozen = [tensor for tensor in (*model.parameters(), *model.buffers()) if not tensor.requires_grad]
    return sum(
        tensor.numel() * bytes_per_weight(quantized) if tensor in matrices else tensor.nbytes for tensor in frozen
    )


def _matrices(part: nn.Module) -> Iterator[tuple[str, int, int]]:
    """The name, the size and the number of stacked experts of each matrix, except those of adapters."""
    for name, layer in part.named_modules():
        if "lora_" in name or isinstance(layer, nn.Conv1d):
            continue
        if isinstance(layer, nn.Linear):  # its weight may be quantized
            yield name, layer.in_features * layer.out_features, 1
            continue
        weights: dict[str, Any] = {**dict(layer.named_parameters(recurse=False)), **stacks_of(layer)}
        for own, shape in ((own, weight.shape) for own, weight in weights.items()):
            if len(shape) > 1:
                yield f"{name}.{own}", shape.numel(), shape[0] if len(shape) == 3 else 1


def _block(
    block: nn.Module, text: Any, width: int, device: torch.device, precision: torch.dtype, stacks: set[nn.Parameter]
) -> Block:
    layers = dict(block.named_modules())
    mixers = {name: layer for name, layer in layers.items() if owns_convolution(layer)}
    attention = {name: layer for name, layer in layers.items() if "Attention" in type(layer).__name__}
    attention = {name: layer for name, layer in attention.items() if name not in mixers}
    routed = next((count for key in _EXPERTS_PER_TOKEN if isinstance(count := getattr(text, key, None), int)), 2)
    matrices = list(_matrices(block))
    others = tuple(f"{name}." for name in (*mixers, *attention))
    mlp_matrices = [matrix for matrix in matrices if not matrix[0].startswith(others)]
    listed = {found[0] for name, *_ in mlp_matrices if (found := re.search(r"experts\.\d+", name))}
    reached = sum(
        size * (routed / (len(listed) or stacked) if re.search(r"(^|\.)experts\.", name) else 1)
        for name, size, stacked in mlp_matrices
    )
    gated = any(re.search(r"gate_proj|gate_up|w3|input_linear", name) for name, *_ in mlp_matrices)
    norms = [name for name, layer in layers.items() if "Norm" in type(layer).__name__]
    return Block(
        weights=sum(size for _, size, _ in matrices),
        norms=sum(not name.startswith(others) for name in norms),
        **_attention(list(attention.values()), width),
        head_norms=any(name.endswith(("q_norm", "q_layernorm")) for name in norms),
        inner=reached / width / (3 if gated else 2),
        gated=gated,
        wide=_wide_tensors(block, device, precision) if gated else 2,
        routed=routed if any(name.endswith("experts") for name in layers) else 0,
        **_mixer(next(iter(mixers.values()), None), width),
        **_experts(block, stacks),
    )


def _experts(block: nn.Module, stacks: set[nn.Parameter]) -> dict[str, Any]:
    """`stacks` are the parameters of an empty model that will be quantized."""
    layers: list[Any] = list(block.modules())
    held = stacks.intersection(block.parameters()) | {one for layer in layers for one in stacks_of(layer).values()}
    adapted = {
        stacks_of(layer.get_base_layer()).get(layer.parameter_name) or layer.get_param()
        for layer in layers
        if hasattr(layer, "parameter_name")
    }
    return {
        "merged": sum(weight.shape.numel() for weight in adapted - held),
        "expanded": sum(weight.shape.numel() * (3 if weight in adapted else 1) for weight in held),
    }


def _attention(layers: list[nn.Module], width: int) -> dict[str, Any]:
    """Read attention's sizes from the layer, as they may vary between layers. Some layers come inside a wrapper."""
    if not layers:
        return {"heads": 0, "queries": 0, "keys": 0}
    outputs = (size for name, size, _ in _matrices(layers[0]) if re.search(r"o_proj|out_proj|c_proj|dense", name))
    queries, own = next(outputs, width * width) // width, vars(layers[-1])
    size = own.get("head_dim") or own.get("v_head_dim") or own.get("head_size") or _USUAL_HEAD
    return {"heads": queries // size, "queries": queries, "keys": 2 * queries // own.get("num_key_value_groups", 1)}


def _wide_tensors(block: nn.Module, device: torch.device, precision: torch.dtype) -> int:
    """The wide tensors that a gated MLP saves. Autograd saves both projections, the activation and the product."""
    layer = feed_forward(block)
    if any(hasattr(part, "limit") for part in block.modules()):  # gpt-oss also saves clamped copies, and more
        return 7
    if device.type == "cuda" and precision != torch.float32 and layer is not None:
        return 3 if fused_forward(layer, downcasts=False) else 4
    return 2 if faster_forward(layer, device) else 4


def _mixer(mixer: Any, width: int) -> dict[str, Any]:
    if mixer is None:
        return {"convolved": 0, "mixed": 0, "state": 0, "scanned": 0, "passes_state": False}
    convolved = sum(layer.out_channels for layer in mixer.children() if isinstance(layer, nn.Conv1d))
    mixed = getattr(getattr(mixer, "out_proj", None), "in_features", width)
    delta, size = getattr(mixer, "head_k_dim", 0), getattr(mixer, "ssm_state_size", 0)
    if not size:  # a delta rule, or a convolution alone
        scanned = bool(delta) * mixed * (21 + delta / DELTA_CHUNK)
    elif chunk := getattr(mixer, "chunk_size", 0):  # Mamba 2: products within a chunk, and a state for each
        heads = getattr(mixer, "num_heads", mixed // _USUAL_HEAD)
        scanned = heads * 4 * (chunk + size) + mixed * (7 + 2 * size / chunk)
    else:  # Mamba: a state for each token
        scanned = 3 * mixed * size
    state = mixed * (delta or size)
    return {"convolved": convolved, "mixed": mixed, "state": state, "scanned": scanned, "passes_state": not size}
