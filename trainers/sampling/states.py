"""The states of convolutional and recurrent layers in continuous batching, with one row for each completion.

The layers run their own code on transformers' cache. A new prompt fills an empty cache, whose state is copied to the
rows of the prompt's completions. Before each later token, the rows of the unfinished completions are gathered into a
cache.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig

from data.batching.batches import to_device
from trainers.kernels.packing import RunMixer


class MixerStates:
    def __init__(self, config: PreTrainedConfig, rows: int) -> None:
        self.config, self.rows = config, rows
        self._tables: dict[tuple[nn.Module, str, int], Tensor] = {}
        self._caches: dict[nn.Module, DynamicCache] = {}  # the cache that each layer last filled

    def for_pass(self, prompts: list[tuple[np.ndarray, slice]], decoding: Tensor) -> Callable[..., Tensor]:
        """The `Packing.mix` of a pass over new prompts, each with its completions' rows, and the `decoding` rows."""

        def mix(mixer: Any, run: RunMixer, hidden: Tensor) -> Tensor:
            tokens, outputs = hidden[0], []
            for path, rows in prompts:
                places = to_device(torch.from_numpy(path), hidden.device)
                self._caches[mixer] = DynamicCache(config=self.config)
                outputs.append((places, run(tokens[places][None], self._caches[mixer])[0]))
                self._store(mixer, rows)
            if len(decoding):
                places = torch.arange(len(tokens) - len(decoding), len(tokens), device=hidden.device)
                for key, states in self._states(mixer):
                    states[key[2]] = self._tables[key][decoding]
                outputs.append((places, run(tokens[places][:, None], self._caches[mixer])[:, 0]))
                self._store(mixer, decoding)
            mixed = outputs[0][1].new_empty(len(tokens), outputs[0][1].shape[1])
            for places, output in outputs:
                mixed[places] = output
            return mixed[None]

        return mix

    def _states(self, mixer: Any) -> Iterator[tuple[tuple[nn.Module, str, int], dict[int, Tensor]]]:
        """For each state of the layer: the key of its table, and the dict in the cache that holds the state."""
        layer = self._caches[mixer].layers[mixer.layer_idx]
        for kind in ("conv_states", "recurrent_states"):
            states = getattr(layer, kind)
            yield from (((mixer, kind, number), states) for number, state in list(states.items()) if state is not None)

    def _store(self, mixer: nn.Module, rows: slice | Tensor) -> None:
        for key, states in self._states(mixer):
            state = states[key[2]]
            if key not in self._tables:
                self._tables[key] = state.new_zeros(self.rows, *state.shape[1:])
            self._tables[key][rows] = state
