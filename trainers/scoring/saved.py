"""Checks that model/, when loaded from disk, gives the same scores as the trained model."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from data.errors import UserError, first_line
from trainers.models.files import ModelFiles
from trainers.models.structure import is_reward_model
from trainers.runtime.memory import free_memory
from trainers.scoring.probe import probe_batch, score_error
from trainers.scoring.scorer import Scorer

log = logging.getLogger("preftune")

# Relative errors, computed in fp32. Rounding the weights to bf16 moves a score by about a tenth of that tolerance.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 1e-2}


@contextmanager
def checked_when_saved(model: PreTrainedModel, files: ModelFiles, dtype: torch.dtype) -> Iterator[None]:
    """Wrap code that saves a model as `files`, in `dtype`. The files are kept whatever the check finds."""
    kind = "SequenceClassification" if is_reward_model(model) else "CausalLM"
    trained = _scores(lambda: model, files)
    yield
    free_memory()
    saved = None if trained is None else _scores(lambda: files.weights(dtype, kind), files)
    if trained is None or saved is None or (error := score_error(saved, trained)) <= _TOLERANCE[dtype]:
        return
    found = f"{files.path} does not score as the trained model does: on a probe they differ by {error:.2%}."
    if dtype == torch.float32:
        raise UserError(f"{found} Do not use it. If the run has an adapter/, that holds what was trained.")
    log.warning(f"{found} Rounding to bf16 can do that, and model.save_dtype=fp32 does not round.")


@torch.no_grad()
def _scores(load: Callable[[], PreTrainedModel], files: ModelFiles) -> Tensor | None:
    """Scores from the model's own forward pass, or None if that cannot run here."""
    try:
        scorer = Scorer(load())
        return scorer(probe_batch(scorer)).cpu()
    except UserError:  # the model does not load
        raise
    except (RuntimeError, ValueError, MemoryError) as error:  # for example, a kernel that runs only on a GPU
        log.warning(f"{files.path} could not be compared with the trained model: {first_line(error)}")
        return None
