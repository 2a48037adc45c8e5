"""Checks that model/, when loaded from disk, gives the same scores as the trained model."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from data.errors import UserError, first_line
from trainers.models.blockwise import keeping_data
from trainers.models.files import ModelFiles
from trainers.models.host import HostParts
from trainers.models.stored_parts import StoredParts
from trainers.models.structure import is_reward_model
from trainers.runtime.memory import free_memory
from trainers.scoring.probe import probe_batch, score_error
from trainers.scoring.scorer import Scorer

log = logging.getLogger("preftune")

# Relative errors, computed in fp32. Rounding the weights to bf16 moves a score by about a tenth of that tolerance.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 1e-2}


@contextmanager
def checked_when_saved(parts: HostParts, files: ModelFiles, dtype: torch.dtype) -> Iterator[None]:
    """Wrap code that saves a model as `files`, in `dtype`. The files are kept whatever the check finds."""
    trained = _scores(_trained(parts), files)
    yield
    free_memory()
    saved = None if trained is None else _scores(_saved(parts, files, dtype), files)
    if trained is None or saved is None or (error := score_error(saved, trained)) <= _TOLERANCE[dtype]:
        return
    found = f"{files.path} does not score as the trained model does: on a probe they differ by {error:.2%}."
    if dtype == torch.float32:
        raise UserError(f"{found} Do not use it. If the run has an adapter/, that holds what was trained.")
    log.warning(f"{found} Rounding to bf16 can do that, and model.save_dtype=fp32 does not round.")


@contextmanager
def _trained(parts: HostParts) -> Iterator[PreTrainedModel]:
    @contextmanager
    def fetched(block: nn.Module) -> Iterator[None]:
        with keeping_data(block):
            parts.fetch(block)
            yield

    with _around_calls(parts.blocks if parts.by_block else [], fetched):
        yield parts.model


@contextmanager
def _saved(parts: HostParts, files: ModelFiles, dtype: torch.dtype) -> Iterator[PreTrainedModel]:
    kind = "SequenceClassification" if is_reward_model(parts.model) else "CausalLM"
    if not parts.by_block:
        yield files.weights(dtype, kind)
        return
    stored = StoredParts(files, kind)

    @contextmanager
    def loaded(part: nn.Module) -> Iterator[None]:
        with stored.loaded(part):
            stored.require_all(part)
            yield

    with loaded(stored.model), _around_calls(stored.blocks, loaded):
        yield stored.model


@contextmanager
def _around_calls(
    blocks: list[nn.Module], context: Callable[[nn.Module], AbstractContextManager[None]]
) -> Iterator[None]:
    """Run each block within its own `context`."""
    with ExitStack() as hooks, ExitStack() as call:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(lambda block, _: call.enter_context(context(block))))
            hooks.enter_context(block.register_forward_hook(lambda *_: call.close()))
        yield


@torch.no_grad()
def _scores(ready: AbstractContextManager[PreTrainedModel], files: ModelFiles) -> Tensor | None:
    """Scores from the model's own forward pass, or None if that cannot run here."""
    try:
        with ready as model:
            scorer = Scorer(model)
            return scorer(probe_batch(scorer))
    except UserError:  # the model does not load
        raise
    except (RuntimeError, ValueError, MemoryError) as error:  # for example, a kernel that runs only on a GPU
        log.warning(f"{files.path} could not be compared with the trained model: {first_line(error)}")
        return None
