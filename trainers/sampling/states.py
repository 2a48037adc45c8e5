"""The states of convolutional and recurrent layers in continuous batching, with one row for each completion.

The layers run their own code on transformers' cache. A new prompt fills an empty cache, whose state then goes to the
rows of the prompt's completions. Before each later token, the unfinished completions' rows are gathered into a cache.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig

from data.batching.batches import to_device
from trainers.kernels.packing import RunMixer

Caches = dict[nn.Module, DynamicCache]


class MixerStates:
    def __init__(self, config: PreTrainedConfig, rows: int) -> None:
        self.config, self.rows = config, rows
        self._tables: dict[tuple[nn.Module, str, int], Tensor] = {}
        self._caches: Caches = {}  # the cache that each layer last filled

    def for_pass(self, prompts: list[tuple[np.ndarray, slice]], decoding: Tensor) -> Callable[..., Tensor]:
        """The `Packing.mix` of a pass over the `decoding` rows and over new prompts.

        Each prompt has the places of its tokens, and its completions' rows.
        """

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

    def write(self, row: int, caches: Caches) -> None:
        for mixer, cache in caches.items():
            self._caches[mixer] = deepcopy(cache)
            self._store(mixer, slice(row, row + 1))

    def copy_of(self, row: int) -> Caches:
        """For each layer, a cache with the states of one row."""
        own = {
            id(states[key[2]]): self._tables[key][row : row + 1].clone()
            for mixer in self._caches
            for key, states in self._states(mixer)
        }
        return {mixer: deepcopy(cache, own) for mixer, cache in self._caches.items()}  # it takes `own` as copied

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
