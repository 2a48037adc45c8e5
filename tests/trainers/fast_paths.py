"""Some of a scorer's fast paths. A CPU takes those of a GPU too."""

from collections import defaultdict
from functools import cache
from itertools import pairwise

import torch

from conf.schema import Config
from trainers.kernels import batched_delta, compiling, varlen
from trainers.patches import state_passing
from trainers.patches.fast_path import install_fast_paths
from trainers.scoring.fast_paths import FAST_PATHS
from trainers.scoring.scorer_paths import ScorerSetup

_VARIANT = compiling._variant
FUSED_LAYERS = ("The fused {}", "The fused rotary embedding", "The fused state passing")
ATTENTION_AND_HEAD = ("Variable-length attention", "FlexAttention", "The fused head")


def install(scorer, *names, config=None):
    paths = {path.name: path for path in FAST_PATHS["kernels"]}
    install_fast_paths([paths[name] for name in names], ScorerSetup(scorer, config or Config(), on_gpu=True))


def trim_last_block(scorer):
    install(scorer, "Trimming the last block")


def fuse_layers(scorer):
    install(scorer, *FUSED_LAYERS)


def kernel_as_documented(query, key, value, layout, spec, last=True):
    """Variable-length attention in plain steps. Its mask is aligned to the last key."""
    assert query.dtype == key.dtype == value.dtype
    assert layout.query_bounds.dtype == layout.key_bounds.dtype == torch.int32
    assert (
        layout.most_queries >= layout.query_bounds.diff().max() and layout.most_keys >= layout.key_bounds.diff().max()
    )
    assert (layout.query_bounds[-1], layout.key_bounds[-1]) == (len(query), len(key))
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    outputs, bounds = [], (pairwise(part.tolist()) for part in (layout.query_bounds, layout.key_bounds))
    for (a, b), (c, d) in zip(*bounds, strict=True):
        distance = torch.arange(b - a)[:, None] + last * (d - c - b + a) - torch.arange(d - c)
        hidden = (distance < 0) | (distance >= (spec.window or d))
        with torch.autocast("cpu", enabled=False):
            logits = torch.einsum("qhd,khd->hqk", query[a:b].float(), key[c:d].float()) * spec.scale
            weights = logits.masked_fill(hidden, -torch.inf).softmax(2)
            outputs.append(torch.einsum("hqk,khd->qhd", weights, value[c:d].float()))
    return torch.cat(outputs).to(query.dtype)


def stand_in_for_attention(monkeypatch, kernel=kernel_as_documented):
    """Let a CPU take the attention of an Ampere or later."""
    monkeypatch.setattr(varlen, "is_ampere", lambda device: True)
    monkeypatch.setattr(varlen, "flash_kernel", kernel)
    monkeypatch.setattr(varlen, "efficient_kernel", kernel)


def walk_as_documented(plan, backward, finals, firsts, corrections, held, written, kept):
    """A chunk at a time, from the plan's tensors alone."""
    for start, stop in pairwise(plan.tree_bounds.tolist()):
        for chunk in plan.by_tree[start:stop].tolist()[:: -1 if backward else 1]:
            above, final, own = finals[plan.parents[chunk]], finals[chunk + 1], corrections[chunk]
            if backward:
                own += written[chunk] @ final.to(own.dtype)
                above += firsts[chunk] + kept[chunk] * final - held[chunk].mT @ own
            else:
                own -= held[chunk] @ firsts[chunk].copy_(above)
                final.copy_(kept[chunk] * above + written[chunk].mT @ own)


def stand_in_for_mixers(monkeypatch):
    """Let a CPU take a GPU's convolution and delta rule."""
    monkeypatch.setattr(state_passing, "takes_cpu_form", lambda tensor: False)
    monkeypatch.setattr(batched_delta, "walk_trees", walk_as_documented)


def fresh_compiler(monkeypatch, *, runs_as_traced):
    """Forget what has been compiled. Returns the list of the graphs that the compiler is given from now on."""
    graphs, compile_ = [], compiling._compile

    def noted(graph, inputs):
        graphs.append(graph)
        return torch.no_grad()(graph.forward) if runs_as_traced else compile_(graph, inputs)

    monkeypatch.setattr(compiling, "_variant", cache(_VARIANT.__wrapped__))
    monkeypatch.setattr(compiling, "_kernels", defaultdict(list))
    monkeypatch.setattr(compiling, "_compile", noted)
    return graphs
