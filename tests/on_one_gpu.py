"""train.py for ranks that share one GPU. NCCL refuses that, so they communicate through gloo."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch.distributed as dist

import train
from trainers.scoring.flat_gradients import FlatGradients

if __name__ == "__main__":
    dist.init_process_group("gloo")
    average = FlatGradients.average
    FlatGradients.average = lambda *arguments: Path("captured").touch() or average(*arguments)
    train.main()
