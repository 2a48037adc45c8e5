"""A vision model's processor: loading it for images alone, and saving it with the run's options."""

import inspect
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image

from data.errors import UserError, first_line
from data.tokens.images import ImageFormat, Json, image_format
from data.tokens.tokenizer import Tokenizer

IMAGE_SETTINGS, SETTINGS = "preprocessor_config.json", "processor_config.json"
_SIZE_OVERRIDES = {"min_pixels", "max_pixels"}  # in Qwen's files, they win over `size`
_PIXTRAL = "transformers.models.pixtral"


def image_format_of(files: Any, config: Any, tokenizer: Tokenizer) -> ImageFormat:
    """`files` are the model's `ModelFiles`."""
    ends = [getattr(config, f"vision_{end}_token_id", None) for end in ("start", "end")]
    opening, closing = (token.content if (token := tokenizer.added_tokens_decoder.get(end)) else "" for end in ends)  # type: ignore[arg-type]
    return ImageFormat(partial(_settings, files), partial(_load, files, config.model_type), (opening, closing))


def check_same_images(files: Any, images: ImageFormat) -> None:
    """A teacher or a reference is given what the policy's processor makes, so its own must make the same."""
    if not (own := image_format(files.tokenizer())):
        return  # it is refused once it is loaded
    own.options = deepcopy(images.options)
    probe = [[Image.radial_gradient("L").convert("RGB").resize((96, 24))]]
    ours, theirs = images.inputs(probe), own.inputs(probe)
    if ours.keys() != theirs.keys() or not all(np.array_equal(ours[name], theirs[name]) for name in ours):
        raise UserError(
            f"{files.setting}={files.path} prepares images differently from the policy, so its scores would be of "
            "other pictures. Name a model with the same processor, or give data.processor_options that make them equal."
        )


def save_options(folder: Path, options: Json) -> None:
    """Write the options into the processor's files in a saved model's folder."""
    stored = {name: folder / name for name in (IMAGE_SETTINGS, SETTINGS) if (folder / name).exists()}
    for name, settings in _with_options(stored, options).items() if options else ():
        stored[name].write_text(json.dumps(settings, indent=2) + "\n")


def _holder(files: Any) -> Any:
    """An adapter may leave its processor to its base."""
    return files if files.file(IMAGE_SETTINGS) or files.file(SETTINGS) else files.base()


def _settings(files: Any, options: Json) -> dict[str, Json]:
    stored = {name: file for name in (IMAGE_SETTINGS, SETTINGS) if (file := _holder(files).file(name))}
    return _with_options(stored, options)


def _with_options(stored: dict[str, Path], options: Json) -> dict[str, Json]:
    found = {name: json.loads(file.read_bytes()) for name, file in stored.items()}
    for settings in filter(None, (found.get(IMAGE_SETTINGS), found.get(SETTINGS, {}).get("image_processor"))):
        if "size" in options and settings.keys() & _SIZE_OVERRIDES:
            for name in ("size", *_SIZE_OVERRIDES):
                settings.pop(name, None)
        settings |= _merged(settings, options)
    return found


def _merged(settings: Json, options: Json) -> Json:
    """The options. One that is a dict, such as `size`, keeps the keys that it does not give."""
    inner = {name: value for name, value in options.items() if isinstance(value, dict)}
    return options | {name: dict(settings.get(name) or {}) | value for name, value in inner.items()}


def _load(files: Any, model_type: str, options: Json) -> Any:
    files = _holder(files)
    if not (settings := _settings(files, {})):
        raise UserError(f"{files.setting}={files.path} has no {IMAGE_SETTINGS}. Save its processor into that folder.")
    named = (found["processor_class"] for found in settings.values() if found.get("processor_class"))
    with files.as_user_error() as (path, source):
        kind = _processor_class(next(named, None), model_type)
        processor = (
            _for_images(kind, path, source) if kind else transformers.AutoProcessor.from_pretrained(path, **source)
        )
    own, stored = processor.image_processor, processor.image_processor.to_dict()
    known = {*getattr(getattr(own, "valid_kwargs", None), "__annotations__", stored)} - {"return_tensors"}
    if unknown := sorted(options.keys() - known):
        raise UserError(
            f"data.processor_options.{unknown[0]} is no setting of {type(own).__name__}. "
            f"Choose from: {', '.join(sorted(known))}."
        )
    options |= _merged(stored, options)
    try:
        processor.image_processor = type(own).from_dict(stored | options) if options else own
    except Exception as error:  # it validates them in many ways
        raise UserError(f"data.processor_options does not suit the processor: {first_line(error)}. Fix it.") from error
    return processor


def _processor_class(name: str | None, model_type: str) -> Any:
    """transformers' own class, or None for one that comes with the model's code."""
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    name = name or PROCESSOR_MAPPING_NAMES.get(model_type)
    if name == "PixtralProcessor":
        with _pixtral_without_torchvision():
            return import_module(f"{_PIXTRAL}.processing_pixtral").PixtralProcessor
    return getattr(transformers, name, None) if name else None


@contextmanager
def _pixtral_without_torchvision() -> Iterator[None]:
    """Its processor imports a function from the torchvision form of its image processor. The PIL form has it too."""
    name = f"{_PIXTRAL}.image_processing_pixtral"
    if transformers.utils.is_torchvision_available() or name in sys.modules:
        yield
        return
    sys.modules[name] = import_module(f"{_PIXTRAL}.image_processing_pil_pixtral")
    try:
        yield
    finally:
        del sys.modules[name]


def _for_images(kind: Any, path: str, source: Json) -> Any:
    """The processor without its parts for video and audio, which would need torchvision."""
    stored, _ = kind.get_processor_dict(path, revision=source["revision"])
    accepted = inspect.signature(kind.__init__).parameters
    parts = dict.fromkeys(kind.get_attributes()) | {
        "tokenizer": transformers.AutoTokenizer.from_pretrained(path, **source),
        "image_processor": _image_loader(kind.__name__.removesuffix("Processor")).from_pretrained(path, **source),
    }
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient(**{name: value for name, value in stored.items() if name in accepted} | parts)


def _image_loader(family: str) -> Any:
    """transformers 5.17 takes two families' PIL forms to need torchvision, unless they come from their own modules."""
    if family in ("Idefics3", "SmolVLM") and not transformers.utils.is_torchvision_available():
        module = import_module(f"transformers.models.{family.lower()}.image_processing_pil_{family.lower()}")
        return getattr(module, f"{family}ImageProcessorPil")
    return import_module("transformers.models.auto.image_processing_auto").AutoImageProcessor
