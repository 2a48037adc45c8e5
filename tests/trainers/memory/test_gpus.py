import pytest

from trainers.memory.gpus import GPUS, installed_gpu, named_gpu


@pytest.mark.parametrize(
    ("name", "key"),
    [("H100", "h100"), ("RTX 4090", "rtx4090"), ("3090", "rtx3090"), ("A100-80GB", "a100-80"), ("a100-40", "a100")],
)
def test_a_name_may_have_any_case_and_punctuation(name, key):
    assert named_gpu(name) is GPUS[key]


@pytest.mark.parametrize(
    ("name", "gb", "key"),
    [
        ("NVIDIA H100 80GB HBM3", 85.02, "h100"),
        ("NVIDIA A100-SXM4-80GB", 85.1, "a100-80"),
        ("NVIDIA A100-SXM4-40GB", 42.4, "a100"),
        ("Tesla T4", 15.8, "t4"),
        ("NVIDIA GeForce RTX 4090", 25.4, "rtx4090"),
        ("NVIDIA L40", 47.7, None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 10.2, None),
    ],
)
def test_an_installed_gpu_is_known_by_its_name_and_its_memory(name, gb, key):
    assert installed_gpu(name, gb * 1e9) is GPUS.get(key)
