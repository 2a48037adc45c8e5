"""Reading a model's files one part at a time, through the conversions that `from_pretrained` applies."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    rename_source_key,
)
from transformers.modeling_utils import LoadStateDictConfig

from data.errors import UserError
from trainers.models.blockwise import separate_blocks
from trainers.models.files import ModelFiles
from trainers.models.structure import name_of


class StoredParts:
    """An empty model, whose parts hold their stored weights in fp32 while they are `loaded`."""

    def __init__(self, files: ModelFiles, kind: str, **options: Any) -> None:
        self.model = model = files.weights(torch.float32, kind, empty=True, **options)
        self.files, self.blocks, self._places = files, separate_blocks(model), files.tensor_files()
        self._conversions, state = get_model_conversion_mapping(model), model.state_dict()
        renamings = [entry for entry in self._conversions if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in self._conversions if isinstance(entry, WeightConverter)]
        self._names = {}  # in the model, of each stored tensor
        for key in sorted(self._places):
            name = rename_source_key(key, renamings, converters, model.base_model_prefix, state)[0]
            self._names[key] = key if name not in state and key in state else name

    @contextmanager
    def loaded(self, part: Any) -> Iterator[None]:
        """`part` is one of `blocks`, or the model itself for the remainder."""
        is_within = self._selector(part)
        empty = {
            name: weight for name, weight in self.model.named_parameters(remove_duplicate=False) if is_within(name)
        }
        try:
            self._read([key for key, name in self._names.items() if is_within(name)])
            if part is self.model:  # tied weights may be stored under either name, or under both and differ
                missing = {name for name in empty if part.get_parameter(name).is_meta}
                part.tie_weights(missing_keys=missing, recompute_mapping=False)
            yield
        finally:
            for name, weight in empty.items():
                owner, _, leaf = name.rpartition(".")
                setattr(self.model.get_submodule(owner), leaf, weight)

    def require_all(self, part: nn.Module) -> None:
        """Raise if a loaded part still lacks a weight."""
        is_within = self._selector(part)
        for name, weight in self.model.named_parameters():
            if weight.is_meta and is_within(name):
                raise UserError(f"{self.files.path} lacks {name}, or holds it in another shape. Do not use it.")

    def _selector(self, part: nn.Module) -> Callable[[str], bool]:
        is_block = part is not self.model
        prefixes = tuple(f"{name_of(block, self.model)}." for block in ([part] if is_block else self.blocks))
        return lambda name: name.startswith(prefixes) == is_block

    def _read(self, keys: Collection[str]) -> None:
        settings = LoadStateDictConfig(weight_mapping=self._conversions, dtype=torch.float32, device_map={"": "cpu"})
        with ExitStack() as stack:
            opened = {file: stack.enter_context(safe_open(file, "pt")) for file in {self._places[key] for key in keys}}
            slices = {key: opened[self._places[key]].get_slice(key) for key in keys}
            convert_and_load_state_dict_in_model(self.model, slices, settings)
