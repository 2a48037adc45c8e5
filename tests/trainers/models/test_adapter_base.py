import huggingface_hub.constants
import pytest

from tests.support import pair_rows
from tests.tiny import log_prob, saved, tiny_model


def test_an_adapter_goes_back_onto_the_revision_that_it_was_trained_on(run, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (repository := tmp_path / "hub" / "models--me--mine").joinpath("refs").mkdir(parents=True)
    model = tiny_model()
    for number, name in enumerate(("main", "v1")):
        model.model.norm.weight.data *= 2
        (repository / "refs" / name).write_text(commit := str(number) * 40)
        saved(model, repository / "snapshots" / commit)
    (row,) = rows = pair_rows(1)
    unmoved = ("mode=sft", "model.lora.rank=2", "train.batch_size=1", "train.lr=0", "data.chat=false")
    adapter = run(*unmoved, "model.path=me/mine", "model.revision=v1", rows=rows).folder / "adapter"
    curve = run(*unmoved, f"model.path={adapter}", rows=rows).curve("train/logps/chosen")
    assert curve == pytest.approx([log_prob(model, row["prompt"], row["chosen"]).item()], rel=1e-5)
