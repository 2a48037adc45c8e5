"""Runs the last block's feed-forward layer on only the tokens that are scored."""

from typing import Any

from torch import Tensor, nn

from trainers.kernels.packing import current_packing


def trim_feed_forward(feed_forward: Any) -> None:
    """Make the layer output zeros outside `Packing.needed`. Hooks stay around any `forward` that it gets later."""
    feed_forward.register_forward_pre_hook(_gather)
    feed_forward.register_forward_hook(_scatter)


def _gather(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor] | None:
    if (packing := current_packing()) is None or packing.needed is None:
        return None
    (hidden,) = inputs
    return (hidden.index_select(-2, packing.needed),)


def _scatter(layer: nn.Module, inputs: Any, output: Any) -> Any:
    if (packing := current_packing()) is None or packing.needed is None:
        return None
    states = output[0] if isinstance(output, tuple) else output  # an MoE layer may also return its router's scores
    shape = (*states.shape[:-2], len(packing.positions), states.shape[-1])
    states = states.new_zeros(shape).index_copy(-2, packing.needed, states)
    return (states, *output[1:]) if isinstance(output, tuple) else states
