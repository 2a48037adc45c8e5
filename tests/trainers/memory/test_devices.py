from types import SimpleNamespace

import psutil
import pytest
import torch

from trainers.memory import devices
from trainers.memory.devices import cgroup_limits, this_device


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "7"}, [7]),
        ("0::/seen/from/outside", {"memory.max": "5"}, [5]),
        (
            "3:cpu:/a\n2:memory:/b\n0::/",
            {"memory/a/memory.limit_in_bytes": "1", "memory/b/memory.limit_in_bytes": "9"},
            [9],
        ),
        ("0::/", {}, []),
    ],
)
def test_the_limits_of_control_groups_are_found(groups, files, expected, tmp_path):
    for name, text in ({"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cgroup_limits(tmp_path)) == expected


def test_a_machines_ranks_share_its_memory_and_its_swap_space(monkeypatch):
    monkeypatch.setattr(devices, "cgroup_limits", lambda: [2**62, 600])
    monkeypatch.setattr(devices.platform, "system", lambda: "Linux")
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=200))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    device = this_device(torch.device("cpu"), 4)
    assert (device.memory, device.limit, device.ranks) == (300, 400, 4)


def test_a_mac_has_what_metal_recommends_and_can_exceed_it(monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 10e9)
    monkeypatch.delenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", raising=False)
    device = this_device(torch.device("mps"), 1)
    assert (device.kind, device.memory, device.limit) == ("mps", 10e9, 17e9)
