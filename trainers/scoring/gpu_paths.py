"""The fused layers alone, for tests on several ranks."""

from conf.schema import Config
from trainers.patches.fast_path import install_fast_paths
from trainers.scoring.fast_paths import FAST_PATHS
from trainers.scoring.scorer import Scorer
from trainers.scoring.scorer_paths import ScorerSetup


def fuse_layers(scorer: Scorer) -> None:
    paths = [path for path in FAST_PATHS["kernels"] if path.name in ("The fused {}", "The fused rotary embedding")]
    install_fast_paths(paths, ScorerSetup(scorer, Config(), on_gpu=True))
