"""The gated delta rule on a forest, for a CPU (Yang et al., 2024, arXiv 2412.06464).

A head's state S is a matrix from keys to values. Each token decays it by exp(g), corrects what it holds for the token's
key by a share beta, and reads it with the query. For a chunk of tokens, with G the running sum of g, e = exp(G) and
D[i, j] = exp(G[i] - G[j]) for i >= j, that is:

    U = (I + beta * K K' * D, strictly lower) \\ (beta * (V - e * K S))       the corrections
    O = e * Q S + (Q K' * D) U                                              the outputs
    S = e[last] * S + (D[last] * K)' U                                      the state that its children start from

Chunks go one at a time, so nothing is padded and a chunk's tensors stay in the cache. The backward pass is written out,
as autograd would keep several times the memory.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from data.batching.forest import Forest, Segment
from trainers.kernels.compiling import without_autocast

CHUNK = 64
EPSILON = 1e-6  # of the queries' and the keys' norms, as in transformers and flash-linear-attention
_MIN_LOG_DECAY = -30.0  # a smaller factor adds nothing in fp32, and would make slow subnormal products


def chunks_of(forest: Forest, device: torch.device) -> list[Segment]:
    """Cut the forest into chunks, each of which starts at a root or continues from the end of another chunk."""
    runs, ends = forest.cut_at_branches(), list[int]()
    for run in runs.segments:
        size = math.ceil(run.length / math.ceil(run.length / CHUNK))
        ends += range(run.start + size - 1, run.last, size)
    return runs.cut_after(ends).segments


def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, *, chunks: list[Segment]) -> Tensor:
    """[tokens, heads, size] in and out, with g and beta as [tokens, heads]. Queries and keys are normalised."""
    with without_autocast(value):
        inputs = (part.float() for part in (query, key, value, g[..., None], beta[..., None]))
        return _DeltaRule.apply(*inputs, chunks, torch.is_grad_enabled()).to(value.dtype)


@dataclass
class _Chunk:
    """One chunk's inputs, heads first."""

    q: Tensor  # [heads, tokens, key size] of unit length, over the root of the key size
    k: Tensor  # of unit length
    v: Tensor  # [heads, tokens, value size]
    beta: Tensor  # [heads, tokens, 1], as are the next three
    q_factor: Tensor
    k_factor: Tensor
    e: Tensor
    decay: Tensor  # [heads, tokens, tokens] D
    qk: Tensor  # Q K' * D
    kk: Tensor  # K K' * D

    @classmethod
    def of(cls, inputs: list[Tensor], segment: Segment) -> "_Chunk":
        q, k, v, g, beta = (_rows(part, segment) for part in inputs)
        q_factor, k_factor = (x.norm(dim=2, keepdim=True).square_().add_(EPSILON).rsqrt_() for x in (q, k))
        q, k = q * q_factor.mul_(q.shape[2] ** -0.5), k * k_factor
        total = g.cumsum(1)
        e = total.clamp(min=_MIN_LOG_DECAY).exp_()
        decay = (total - total.mT).clamp_(_MIN_LOG_DECAY, 0).exp_().tril_()
        return cls(q, k, v, beta, q_factor, k_factor, e, decay, (q @ k.mT).mul_(decay), (k @ k.mT).mul_(decay))

    @property
    def to_end(self) -> Tensor:
        """[heads, tokens, 1] D[last]"""
        return self.decay[:, -1, :, None]


def _rows(tensor: Tensor, segment: Segment) -> Tensor:
    return tensor[segment.start : segment.last + 1].transpose(0, 1)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(2, keepdim=True)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, segments, training = arguments
        output, states, kept = torch.empty(inputs[2].shape), dict[int | None, Tensor](), list[Tensor | None]()
        parents = {segment.parent for segment in segments}
        for segment in segments:
            c, state = _Chunk.of(inputs, segment), states.get(segment.parent)
            error = c.v if state is None else torch.addcmul(c.v, c.e, c.k @ state, value=-1)
            identity = torch.eye(segment.length).expand_as(c.kk)
            inverse = torch.linalg.solve_triangular(c.beta * c.kk, identity, upper=False, unitriangular=True)
            corrections = (inverse * c.beta.mT) @ error
            read = c.qk @ corrections
            _rows(output, segment).copy_(read if state is None else read.addcmul_(c.e, c.q @ state))
            if segment.last in parents:
                written = (c.k * c.to_end).mT @ corrections
                states[segment.last] = written if state is None else written.addcmul_(state, c.e[:, -1:])
            if training:
                kept += [state, inverse, corrections]
        ctx.save_for_backward(*inputs, *kept)
        ctx.segments = segments
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = list(ctx.saved_tensors)
        inputs, to_states = saved[:5], dict[int, Tensor]()
        gradients = [torch.empty(part.shape) for part in inputs]
        for number, segment in reversed(list(enumerate(ctx.segments))):
            chunk, (state, inverse, corrections) = _Chunk.of(inputs, segment), saved[5 + 3 * number : 8 + 3 * number]
            to_output, to_final = _rows(upstream, segment).contiguous(), to_states.pop(segment.last, None)
            *to_inputs, to_state = _backward(chunk, state, inverse, corrections, to_output, to_final)
            for whole, part in zip(gradients, to_inputs, strict=True):
                _rows(whole, segment).copy_(part)
            if segment.parent is not None:
                earlier = to_states.get(segment.parent)
                to_states[segment.parent] = to_state if earlier is None else earlier.add_(to_state)
        return *gradients, None, None


def _backward(
    c: _Chunk, state: Tensor | None, inverse: Tensor, corrections: Tensor, to_output: Tensor, to_final: Tensor | None
) -> tuple[Any, ...]:
    """One chunk's gradients of q, k, v, g, beta and its first state, from those of its outputs and its final state."""
    to_corrections = c.qk.mT @ to_output
    if to_final is not None:
        to_corrections.addcmul_(c.to_end, c.k @ to_final)
    to_target = inverse.mT @ to_corrections  # of beta * (V - e * K S)
    to_v = to_target * c.beta
    to_qk, to_system = to_output @ corrections.mT, (to_target @ corrections.mT).tril_(-1).neg_()
    through_system = to_system * c.kk
    to_beta = _dot(to_target, c.v) + through_system.sum(2, keepdim=True)
    to_log_decay = (to_qk * c.qk).addcmul_(through_system, c.beta)
    to_total = (to_log_decay.sum(2) - to_log_decay.sum(1))[..., None]
    to_qk, to_kk = to_qk.mul_(c.decay), to_system.mul_(c.beta).mul_(c.decay)
    to_q, to_k, to_state = to_qk @ c.k, (to_qk.mT @ c.q).baddbmm_(to_kk + to_kk.mT, c.k), None
    if state is not None:
        to_read, to_held = to_output * c.e, to_target * -c.e  # of Q S, and of beta * K S
        by_q, by_k = to_read @ state.mT, to_held @ state.mT
        held = _dot(by_k, c.k)
        to_beta += held
        to_total += _dot(by_q, c.q).addcmul_(held, c.beta)
        to_q += by_q
        to_k.addcmul_(by_k, c.beta)
        to_state = (c.q.mT @ to_read).baddbmm_(c.k.mT, to_held.mul_(c.beta))
    if to_final is not None:
        by_k = (corrections @ to_final.mT).mul_(c.to_end)
        written = _dot(by_k, c.k)
        to_k += by_k
        to_total -= written
        to_total[:, -1:] += written.sum(1, keepdim=True)
        if state is not None and to_state is not None:
            to_total[:, -1:] += c.e[:, -1:] * (to_final * state).sum((1, 2), keepdim=True)
            to_state.addcmul_(to_final, c.e[:, -1:])
    to_q = to_q.addcmul_(c.q, _dot(to_q, c.q), value=-c.q.shape[2]).mul_(c.q_factor)
    to_k = to_k.addcmul_(c.k, _dot(to_k, c.k), value=-1).mul_(c.k_factor)
    return to_q, to_k, to_v, to_total.flip(1).cumsum(1).flip(1), to_beta, to_state
