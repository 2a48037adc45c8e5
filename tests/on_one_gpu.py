"""train.py for ranks that share one GPU. NCCL allows that if each rank names another host, and then uses loopback."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ |= {"NCCL_HOSTID": f"rank{os.environ['RANK']}", "NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo"}

import train
from trainers.scoring.flat_gradients import FlatGradients

if __name__ == "__main__":
    average = FlatGradients.average
    FlatGradients.average = lambda *arguments: Path("captured").touch() or average(*arguments)
    train.main()
