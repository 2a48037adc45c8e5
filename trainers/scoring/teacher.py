"""Teachers: models whose next-token distributions the policy's are compared with, at every trained token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeVar

from torch import Tensor

from data.errors import UserError
from data.examples import Example
from data.tokens.teacher_context import ContextFormat
from trainers.distributed.sharding import full_tensor
from trainers.kernels.divergence import REVERSE_KL
from trainers.kernels.head import OtherHead
from trainers.models.token_rows import delta_of
from trainers.scoring.executor import Executor, Shard
from trainers.scoring.loaded import LoadedModel
from trainers.scoring.scorer import Scorer
from trainers.scoring.tokens import predicting_states, token_scores

T = TypeVar("T")


class Reference(Protocol):
    """Lends a model to a function. The model may be in memory only during that call."""

    def use(self, work: Callable[[LoadedModel], T]) -> T: ...


class Teacher(Protocol):
    def attach(self, shard: Shard, executor: Executor, examples: Sequence[Example], mix: float = REVERSE_KL) -> Shard:
        """The `token_shard` of these examples, with the divergence from the teacher as the third row of its scores.

        trainers/kernels/divergence.py defines `mix`. All ranks call this.
        """


@dataclass(frozen=True)
class ModelTeacher:
    """A model in this process. A shard holds its final states, and its logits are computed a tile at a time."""

    model: Reference
    temperature: float
    tokens: int | None = None  # the tokenizer's size, if rows of the heads beyond it are to be ignored
    context: ContextFormat | None = None

    def attach(self, shard: Shard, executor: Executor, examples: Sequence[Example], mix: float = REVERSE_KL) -> Shard:
        return self.model.use(lambda model: self._attach(shard, executor, model.scorer, mix))

    def _attach(self, shard: Shard, executor: Executor, teacher: Scorer, mix: float) -> Shard:
        assert teacher.logits
        head, micro_batches = teacher.model.get_output_embeddings(), list(shard.micro_batches)

        def fixed(weight: Tensor) -> Tensor:
            is_swapped = teacher is executor.scorer and weight.requires_grad
            return full_tensor(weight.detach().clone() if is_swapped else weight.detach())

        weight, bias = fixed(head.weight), None if head.bias is None else fixed(head.bias)
        if (delta := delta_of(head)) is not None:
            weight = weight.index_add(0, head.rows_lora_ids, fixed(delta).to(weight.dtype))
        rest = (weight[: self.tokens], bias, teacher.logits.at(self.temperature), mix)
        states = executor.read_each(
            micro_batches, teacher, predicting_states, self.context.inserted if self.context else None
        )
        reads = [partial(token_scores, temperature=self.temperature, other=OtherHead(own, *rest)) for own in states]
        return replace(shard, micro_batches=[replace(m, read=r) for m, r in zip(micro_batches, reads, strict=True)])


def require_exact_kl(policy: Scorer, reference: Scorer) -> None:
    sizes = [scorer.logits and len(scorer.model.get_output_embeddings().weight) for scorer in (policy, reference)]
    if not sizes[0] or sizes[0] != sizes[1]:
        raise UserError(
            "mode.kl=exact needs a policy and a reference whose heads are plain linear layers of one size, without "
            "adapters. Leave mode.kl out."
        )
