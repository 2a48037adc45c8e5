"""Every fast path that a model gets as it loads, in order. To add one, add an entry to `FAST_PATHS`.

Others call `proves` on first use: tiled feed-forward layers, CUDA graphs, continuous batching, the caches of earlier
turns, and the compiled `adamw_bf16`.
"""

import torch
from transformers import PreTrainedModel

from trainers.kernels.embeddings import look_up_in_place
from trainers.patches import faster, fusing, state_passing
from trainers.patches.fast_path import FastPath, ModelSetup, install_fast_paths
from trainers.scoring import scorer_paths as paths


def _always(setup: object) -> bool:
    return True


FAST_PATHS = {
    # These take a `ModelSetup` and need no weights. They come before `Scorer` and FSDP, which wrap the layers.
    "layers": [
        FastPath("In-place embedding gradients", _always, lambda setup: look_up_in_place(setup.model)),
        FastPath("LoRA without casts", lambda setup: setup.precision != torch.float32, faster.leave_casts_to_autocast),
        FastPath("Experts in 16 bits", faster.stacked_experts, faster.cast_experts),
        FastPath("No padding check", _always, faster.skip_padding_check),
        FastPath("The faster {}", faster.find_layers, faster.install, faster.compare, in_fp32=True),
        FastPath("CPU linear layers", lambda setup: setup.device.type == "cpu", faster.install_linear),
        FastPath(
            "State passing in {}", state_passing.find_mixers, state_passing.install, state_passing.compare, in_fp32=True
        ),
        FastPath("Rotary", faster.has_rotary, faster.install_rotary, faster.compare_rotary, in_fp32=True, quiet=True),
    ],
    # The rest take a `ScorerSetup`. This one makes its own comparisons, as `train.layout` decides what a failure means.
    "layout": [FastPath("The tiled head and the packed layout", _always, paths.install_layout)],
    # These come after the check of the precision, which may load the model again in fp32.
    "kernels": [
        FastPath("Trimming the last block", paths.can_trim, paths.install_trimming, paths.compare_trimming, quiet=True),
        FastPath("The fused {}", paths.fusable_layers, fusing.install, fusing.compare),
        FastPath("The fused rotary embedding", paths.rotary_calls, fusing.install_rotary, fusing.compare_rotary),
        FastPath("The fused state passing", paths.can_fuse_mixers, paths.install_mixers, paths.compare_mixers),
        FastPath("Variable-length attention", paths.can_use_varlen, paths.install_varlen, paths.compare_varlen),
        FastPath("FlexAttention", paths.can_use_flex, paths.install_flex, paths.compare_flex),
        FastPath("flash-linear-attention", paths.trains_through_library, paths.install_library, paths.compare_library),
        FastPath("The fused head", paths.can_fuse_head, paths.install_head, paths.compare_head),
        FastPath("The fused entropy", paths.can_fuse_entropy, paths.install_entropy, paths.compare_entropy),
    ],
}


def speed_up_layers(model: PreTrainedModel, device: torch.device, precision: torch.dtype = torch.float32) -> None:
    install_fast_paths(FAST_PATHS["layers"], ModelSetup(model, device, precision))
