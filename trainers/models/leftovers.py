"""Carries over the parts of a published model that transformers does not load: processor files and unused tensors."""

import json
import logging
import re
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from data.storage import atomic_write
from trainers.models.files import ModelFiles

log = logging.getLogger("preftune")

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_PROCESSOR_TEMPLATE = "chat_template.json"


def copy_processor(source: ModelFiles, folder: Path, *, with_template: bool) -> None:
    """Copy the image, video and audio settings. A processor's chat template would hide a new one that the run set."""
    names = (*_PROCESSOR_FILES, *([_PROCESSOR_TEMPLATE] if with_template else []))
    if set(source.copy_files(names, folder)).isdisjoint(_PROCESSOR_FILES):
        log.warning(
            f"No processor's settings were found with {source.path}, so model/ takes only text. If it is a hub model "
            "and the hub is out of reach, copy its *processor_config.json files into model/."
        )


def copy_stored_names(source: PreTrainedModel | None, twin: PreTrainedModel | None) -> None:
    """Make a model that was built empty save its tensors under the names that `source` was loaded from."""
    if twin is not None:
        twin._weight_conversions = getattr(source, "_weight_conversions", None)


def add_unloaded_tensors(source: ModelFiles, model: PreTrainedModel, folder: Path) -> None:
    """Add to a saved model those of the source's tensors that it lacks, such as a multi-token prediction head's."""
    saved, published = ModelFiles(str(folder), "run_dir").tensor_files(), source.tensor_files()
    if not any(name in saved for name in published):  # the source stores only the body, as GPT-2 does
        return
    missing = [name for name in published if name not in saved]
    layers = {name.rsplit(".", up)[0] for name in saved for up in (1, 2, 3)}
    # A missing tensor inside a saved layer is a buffer that is now computed, or a quantized form of a weight.
    missing = [name for name in missing if not _is_within(name, layers) and not name.endswith(".inv_freq")]
    if not missing:
        return
    if {_layer(name) for name in saved} - {_layer(name) for name in published}:
        log.warning(
            f"{source.path} names its tensors in another way, so {missing[0]} and the like are not carried over."
        )
        return
    file = min(saved.values(), key=lambda file: file.stat().st_size)  # the smallest, as it is read whole
    tensors = load_file(file, backend="pread")  # Windows cannot replace a mapped file
    for name in missing:
        with safe_open(published[name], "pt") as stored:
            tensors[name] = stored.get_tensor(name)
        if re.fullmatch(r"(language_model\.)?(lm_head|embed_out)\.weight", name):  # a tied head, which has been trained
            tensors[name] = model.get_output_embeddings().weight.detach().cpu()
    with atomic_write(file) as scratch:
        save_file(tensors, scratch, {"format": "pt"})
    if (index := folder / SAFE_WEIGHTS_INDEX_NAME).exists():
        content = json.loads(index.read_text())
        content["weight_map"] |= dict.fromkeys(missing, file.name)
        content["metadata"]["total_size"] += sum(tensors[name].nbytes for name in missing)
        index.write_text(json.dumps(content, indent=2))


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _is_within(name: str, layers: set[str]) -> bool:
    return ".weight." in name or (_layer(name) in layers and bool(re.search(r"\.\d+\.", name)))
