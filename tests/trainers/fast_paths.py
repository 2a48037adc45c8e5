"""Some of a scorer's fast paths. A CPU takes those of a GPU too."""

from conf.schema import Config
from trainers.patches.fast_path import install_fast_paths
from trainers.scoring.fast_paths import FAST_PATHS
from trainers.scoring.scorer_paths import ScorerSetup

FUSED_LAYERS = ("The fused {}", "The fused rotary embedding")
ATTENTION_AND_HEAD = ("Variable-length attention", "The fused head")


def install(scorer, *names, config=None):
    paths = {path.name: path for path in FAST_PATHS["kernels"]}
    install_fast_paths([paths[name] for name in names], ScorerSetup(scorer, config or Config(), on_gpu=True))


def trim_last_block(scorer):
    install(scorer, "Trimming the last block")


def fuse_layers(scorer):
    install(scorer, *FUSED_LAYERS)
