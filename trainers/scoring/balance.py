"""The MoE load-balancing loss (Fedus et al., 2021, arXiv 2101.03961, eq. 4), computed for each sequence separately.

The loss is the number of experts times the sum, over experts, of the fraction of tokens routed to the expert and its
mean router probability. Both are averaged over all routers, as in transformers. A loss over a whole micro-batch would
depend on how the step is divided.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from data.batching.batches import to_device
from trainers.models.structure import routers


@dataclass
class Routing:
    logits: Tensor  # [places, experts]
    chosen: Tensor | None  # [places, experts per token], or None if the router does not return them

    def choices_and_probabilities(self, config: PreTrainedConfig) -> Tensor:
        """[2, places, experts]: a mask of the experts that each token is routed to, and the router's softmax."""
        probabilities = self.logits.flatten(0, -2).float().softmax(1)
        chosen = probabilities.topk(config.num_experts_per_tok).indices if self.chosen is None else self.chosen
        return torch.stack([torch.zeros_like(probabilities).scatter_(1, chosen.flatten(0, -2), 1.0), probabilities])


@contextmanager
def recorded_routing(model: PreTrainedModel) -> Iterator[list[Routing]]:
    """Yield a list that gains an entry for each router that runs.

    The hooks compute nothing, because a checkpointed layer is recomputed without them and must save the same tensors.
    """
    records, logits = list[Routing](), dict[nn.Module, Tensor]()

    def keep_logits(router: nn.Module, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        logits[router] = output

    def record(router: nn.Module, inputs: Any, output: Any) -> None:
        parts = output if isinstance(output, tuple) else (output,)
        if isinstance(router, nn.Linear):  # the logits are the last output with one value per expert
            own = [part for part in parts if part.is_floating_point() and part.shape[-1] == router.out_features][-1]
        else:  # the logits come from a linear layer inside the router, or else are its first output
            own = logits.pop(router, parts[0])
        records.append(Routing(own, next((part for part in parts if not part.is_floating_point()), None)))

    with ExitStack() as hooks:
        for router in routers(model):
            for layer in (child for child in router.children() if isinstance(child, nn.Linear)):
                hooks.enter_context(layer.register_forward_hook(partial(keep_logits, router)))
            hooks.enter_context(router.register_forward_hook(record))
        yield records


def balance_losses(records: list[Routing], paths: list[np.ndarray], config: PreTrainedConfig) -> Tensor:
    """The loss of each sequence. A path lists the places of one sequence's tokens in the batch."""
    by_place = torch.stack([record.choices_and_probabilities(config) for record in records]).mean(0)
    lengths = np.array(list(map(len, paths)))
    arrays = np.concatenate(paths), np.repeat(np.arange(len(paths)), lengths), lengths
    places, owners, counts = (to_device(torch.from_numpy(array), by_place.device) for array in arrays)
    sums = by_place.new_zeros(2, len(paths), by_place.shape[2]).index_add(1, owners, by_place.index_select(1, places))
    fractions, probabilities = sums / counts[:, None]
    return by_place.shape[2] * (fractions * probabilities).sum(1)
