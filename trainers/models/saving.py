"""Writing a trained model as model/, for plain `from_pretrained`, and its adapter as adapter/."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from transformers import PreTrainedModel

from data.errors import UserError, first_line
from data.storage import atomic_write, is_write_failure
from data.tokens.images import image_format
from trainers.models import adapters, tiny
from trainers.models.blockwise import release
from trainers.models.builder import CHAT_SETTING, QUESTIONS_SETTING, ModelBuilder
from trainers.models.host import HostParts
from trainers.models.leftovers import add_unloaded_tensors, copy_processor
from trainers.models.merging import Rounding, merged, merged_parts, round_weights
from trainers.models.precision import saved_dtype
from trainers.models.processors import IMAGE_SETTINGS, SETTINGS, save_options
from trainers.models.shards import save_shards
from trainers.models.source_files import copy_notices, keep_config, keep_tokenizer, remove_local_paths
from trainers.models.structure import is_multimodal, is_reward_model

log = logging.getLogger("preftune")


def save_model(
    model: PreTrainedModel,
    builder: ModelBuilder,
    generation: transformers.GenerationConfig | None,
    folder: Path,
    card: str,
    parts: HostParts | None,
) -> float | None:
    """Save the model that `builder` built, with its tokenizer and its card. The model cannot be used afterwards.

    Without `parts`, only the adapter is saved. With them, `fetch_resident` must have been called. Returns the fraction
    of the learned change that `model.save_dtype` loses, if it rounds and the fraction can be measured.
    """
    rounding = Rounding(saved_dtype(builder.config))
    counted = rounding.dtype != torch.float32
    tokenizer, source = builder.vocabulary.tokenizer, builder.source

    with TemporaryDirectory() as place:
        common = Path(place, "common")  # the files that both folders get
        with _as_user_error(folder / "model"):
            tokenizer.save_pretrained(common)
            if generation:
                generation.to_json_file(common / "generation_config.json")
            if source.path != tiny.NAME:
                with _if_source_exists("its licence, and its own tokenizer files"):
                    copy_notices(source, common)
                    keep_tokenizer(source, tokenizer, common)
            (common / "README.md").write_text(card, encoding="utf-8")
        if builder.lora.rank:
            with _new_folder(folder / "adapter") as scratch:
                base_id = source.path if source.revision or source.path == tiny.NAME else None
                adapters.save_adapter(model, scratch, base_id, source.revision, builder.quantized)
                _save_reward_config(adapters.unwrap_peft(model), scratch)
                if builder.vocabulary.has_images or builder.config.data.processor_options:
                    with _if_source_exists("its processor"):
                        _add_processor(builder, scratch)
                _finish(scratch, common)
        if not parts:
            return None
        if not builder.lora.rank:
            start = _starting_model(builder) if counted else None
            counted = start is not None
            round_weights(model, rounding, start)
            del start
        with _new_folder(folder / "model") as scratch:
            if generation:
                # transformers loads some settings that it refuses to save, such as a temperature without sampling.
                parts.model.generation_config = transformers.GenerationConfig()
            if parts.by_block:
                save_shards(parts.model, merged_parts(model, rounding, parts.fetch), len(parts.blocks) + 1, scratch)
            else:
                (merged(model, rounding) if builder.lora.rank else model).save_pretrained(scratch)
            if source.path != tiny.NAME:
                with _if_source_exists("its own config, any processor files and unused tensors"):
                    _add_source_files(parts.model, builder, scratch)
            _finish(scratch, common)
    release(parts.model)
    return rounding.lost if counted else None


def _save_reward_config(model: PreTrainedModel, folder: Path) -> None:
    """Save the config values that an adapter needs to load as a reward model on top of a language model."""
    if is_reward_model(model):
        names = ("num_labels", "pad_token_id", CHAT_SETTING, QUESTIONS_SETTING)
        config = {name: getattr(model.config, name) for name in names}
        (folder / adapters.REWARD_CONFIG).write_text(json.dumps(config))


def _starting_model(builder: ModelBuilder) -> PreTrainedModel | None:
    try:
        return builder.build()
    except UserError as error:
        log.warning(f"The rounding loss of model.save_dtype cannot be measured. {error}")
        return None


def _add_source_files(model: PreTrainedModel, builder: ModelBuilder, folder: Path) -> None:
    """Add what only the source's files hold."""
    source = builder.source
    keep_config(source, folder)
    if is_multimodal(model.config):
        _add_processor(builder, folder)
    if not is_reward_model(model) and builder.version > 1:
        add_unloaded_tensors(source, model, folder)


def _add_processor(builder: ModelBuilder, folder: Path) -> None:
    """An adapter that the run started from may have a processor with its own options."""
    source, tokenizer = builder.source, builder.vocabulary.tokenizer
    copy_processor(source, folder, with_template=source.tokenizer().chat_template == tokenizer.chat_template)
    if builder.files.base() != builder.files:
        builder.files.copy_files((IMAGE_SETTINGS, SETTINGS), folder)
    if images := image_format(tokenizer):
        save_options(folder, images.options)


def _finish(folder: Path, common: Path) -> None:
    shutil.copytree(common, folder, dirs_exist_ok=True)
    remove_local_paths(folder)


@contextmanager
def _if_source_exists(what: str) -> Iterator[None]:
    """Wrap code that reads the source's files. If those are gone, the trained weights are still worth saving."""
    try:
        yield
    except UserError as error:
        log.warning(f"The saved model lacks these parts of its source: {what}. {error}")


@contextmanager
def _new_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `folder`. That exists already only if a run was killed as it ended."""
    with _as_user_error(folder), atomic_write(folder, folder.with_name(f".{folder.name}.part")) as scratch:
        scratch.mkdir(parents=True)
        yield scratch


@contextmanager
def _as_user_error(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_write_failure(error):
            raise
        raise UserError(
            f"{folder} could not be written: {first_line(error)}. Free some disk space and repeat the command."
        ) from error
