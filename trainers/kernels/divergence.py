"""The divergences of distillation, from a student's log-probabilities and a teacher's.

`mix` is the teacher's share of the mixture in the generalized Jensen-Shannon divergence (Agarwal et al., 2023, eq. 1).
As that vanishes at both ends, 0 stands for the forward KL and 1 for the reverse KL.
"""

import math

import torch
from torch import Tensor

FORWARD_KL, REVERSE_KL = 0.0, 1.0
_LEAST_TAIL = 1e-7  # fp32 log-probabilities cannot resolve a smaller remainder


def terms(student: Tensor, teacher: Tensor, mix: float) -> Tensor:
    """Each token's part of the divergence."""
    if mix == REVERSE_KL:
        return student.exp() * (student - teacher)
    if mix == FORWARD_KL:
        return teacher.exp() * (teacher - student)
    mixture = _mixture(student, teacher, mix)
    return mix * teacher.exp() * (teacher - mixture) + (1 - mix) * student.exp() * (student - mixture)


def slopes(student: Tensor, teacher: Tensor, mix: float) -> Tensor:
    """The derivatives of `terms` by the student's log-probabilities, for any `mix` below 1."""
    if mix == FORWARD_KL:
        return -teacher.exp()
    return (student - _mixture(student, teacher, mix)).mul_(student.exp()).mul_(1 - mix)


def over_top_tokens(student: Tensor, teacher: Tensor, mix: float) -> Tensor:
    """[rows] the divergence over [rows, K] tokens and one tail for all others. It is at most that over all tokens.

    A token with a teacher's value of -inf is padding.
    """
    is_given = teacher.isfinite()

    def with_tail(log_probs: Tensor) -> Tensor:
        given = log_probs.double().where(is_given, 0)
        tail = 1 - (given.exp() * is_given).sum(1, keepdim=True)
        return torch.cat([given, tail.clamp(min=_LEAST_TAIL).log()], 1)

    return terms(with_tail(student), with_tail(teacher), mix).sum(1).float()


def _mixture(student: Tensor, teacher: Tensor, mix: float) -> Tensor:
    return torch.logaddexp(student + math.log(1 - mix), teacher + math.log(mix))
