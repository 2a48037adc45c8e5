"""Every family of the shared zoo, through whole runs."""

import runpy
import shutil
from functools import cache

import pytest
import transformers

from tests.support import ROOT, pair_rows
from tests.trainers.models.test_published import assert_scores_as_trained, held_out, tensors

# The families are the rows of the table in the docs.
PAGE = (ROOT / "docs" / "models.md").read_text()
FAMILIES = [
    name for line in PAGE.splitlines() if line.startswith("| `") for name in line.split("|")[1].split("`")[1::2]
]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def zoo(shared, tmp_path_factory):
    module, root = runpy.run_path(str(shared / "cases" / "models" / "zoo.py")), tmp_path_factory.mktemp("zoo")
    kinds = {getattr(transformers, name).config_class.model_type for name, _ in module["SPECS"].values()}
    assert kinds <= set(FAMILIES), "docs/models.md lacks a family"

    @cache
    def family(number):
        name, spec = list(module["SPECS"].items())[number]
        module["build"](spec, root / name)
        return root / name, getattr(transformers, spec[0])

    assert len(module["SPECS"]) == 24
    return family


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("number", range(24))
def test_a_family_trains_packed_on_the_padded_curve_and_is_saved_whole(number, rank, zoo, run, pairs, tmp_path, caplog):
    source, kind = zoo(number)
    usual = (
        f"model.path={source}",
        f"model.lora.rank={rank}",
        "train.batch_size=3",
        "train.max_steps=3",
        # Adapters need the higher rate to move a score. At 1e-3, rounding alone parts two full runs of Gemma 4.
        f"train.lr={5e-3 if rank else 3e-4 if source.name == 'gemma4_text' else 1e-3}",
        *held_out(pairs),
    )
    packed = run(*usual, "train.show_replies=1", "sampling.max_new_tokens=4")
    shutil.rmtree(tmp_path / "cache")
    padded = run(*usual, "train.layout=padded")
    assert packed.summary["layout"] == "packed" and "is not used" not in caplog.text
    for name in ("train/loss", "train/grad_norm", "eval/loss"):
        assert packed.curve(name) == pytest.approx(padded.curve(name), rel=1e-4)
    before, after = tensors(source), tensors(packed.folder / "model")
    assert before.keys() == after.keys()
    changed = {name for name in before if not before[name].float().equal(after[name])}
    assert not [name for name in changed if "visual" in name or "vision" in name or "multi_modal" in name]
    if rank:
        assert any(".experts." in name for name in changed) == any(".experts." in name for name in before)
        assert not [name for name in changed if "router" in name or ".gate." in name]
    assert_scores_as_trained(kind.from_pretrained(packed.folder / "model"), packed)


@pytest.mark.parametrize("number", range(24))
def test_a_family_trains_a_reward_model_with_its_router_loss(number, zoo, run, pairs):
    source, _ = zoo(number)
    mixture = any(".experts." in name for name in tensors(source))
    usual = ("mode=reward", "train.batch_size=3", "train.max_steps=2", *held_out(pairs))
    result = run(f"model.path={source}", *usual, f"mode.router_weight={0.01 * mixture}", rows=pair_rows(6))
    again = run("task=eval", f"model.path={result.folder / 'model'}", "train.layout=padded", *usual)
    assert result.summary["layout"] == "packed" and result.summary["eval"] != result.summary["eval_before"]
    assert again.summary["eval"] == pytest.approx(result.summary["eval"], rel=1e-4, abs=1e-5)
    # Routers start near to even, where the loss is the number of experts that a token is sent to.
    assert [round(loss) for loss in result.curve("train/router_loss")[:1]] in ([[1], [2]] if mixture else [[]])
