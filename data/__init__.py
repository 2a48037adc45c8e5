"""The data layer: sources -> records -> examples -> batches. It does not depend on any model.

The public interfaces are imported on first use, so that importing a light module loads neither torch nor datasets.
"""

from importlib import import_module
from typing import Any

_MODULES = {
    "DataCollatorWithPaddingForDPO": "interfaces.paired",
    "HFDataLoader": "batching.loader",
    "UnpairedPreferenceDataset": "interfaces.unpaired",
    "blending_datasets": "interfaces.blending",
    "get_batch_iterator": "interfaces.batch_iterator",
    "get_encode_function": "interfaces.paired",
    "get_processor": "interfaces.processors",
    "iterative_dpo_processor": "interfaces.processors",
    "preprocess_data": "interfaces.unpaired",
    "preprocess_dataset": "interfaces.paired",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
