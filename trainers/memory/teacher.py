"""The shape of a run's teacher, which every choice of a micro-batch or a KV cache must leave room for."""

import torch

from conf.schema import Config, Lora
from trainers.memory.shapes import ModelShape
from trainers.models.builder import ModelBuilder
from trainers.models.roles import teacher_files
from trainers.models.tiny import tiny_tokenizer
from trainers.models.vocabulary import Vocabulary

_shapes: dict[str, ModelShape] = {}


def teacher_shape(config: Config, precision: torch.dtype, device: str) -> ModelShape | None:
    """None unless the teacher is a model of its own in this process. No weights are read."""
    if not (files := teacher_files(config)):
        return None
    key = repr((files, files.config().to_json_string(), config.teacher.quantization, config.shards, precision, device))
    if key not in _shapes:
        tokenizer = tiny_tokenizer()  # with it, the model keeps the embeddings that its config gives
        vocabulary = Vocabulary(tokenizer, 1, tokenizer.eos_token_id)
        _shapes[key] = ModelShape.unloaded(ModelBuilder(config, files, vocabulary, Lora(), precision), device)
    return _shapes[key]
