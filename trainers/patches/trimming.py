"""The last block's feed-forward layer, on only the places that are scored."""

from typing import Any

from torch import Tensor, nn

from trainers.kernels.packing import current_packing


def finish_needed_only(feed_forward: nn.Module) -> None:
    """Make the last block's feed-forward layer give zeros wherever the packing says that no state is needed."""

    def pick(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        packing = current_packing()
        if packing is None or packing.needed is None:
            return None
        (hidden,) = inputs
        return (hidden.index_select(-2, packing.needed),)

    def spread(layer: nn.Module, inputs: Any, output: Any) -> Any:
        packing = current_packing()
        if packing is None or packing.needed is None:
            return None
        states = output[0] if isinstance(output, tuple) else output  # a mixture may add its router's scores
        shape = (*states.shape[:-2], len(packing.positions), states.shape[-1])
        states = states.new_zeros(shape).index_copy(-2, packing.needed, states)
        return (states, *output[1:]) if isinstance(output, tuple) else states

    # As hooks, these stay around whatever `forward` the layer is given later.
    feed_forward.register_forward_pre_hook(pick)
    feed_forward.register_forward_hook(spread)
