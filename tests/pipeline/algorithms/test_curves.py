import json

import pytest


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "dpo_text",
        pytest.param("kto_text", marks=pytest.mark.slow),
        pytest.param("ipo_text", marks=pytest.mark.slow),
        pytest.param("dpo_chat", marks=pytest.mark.slow),
        pytest.param("sft_chat", marks=pytest.mark.slow),
    ],
)
def test_loss_and_gradient_norm_match_the_curve_recorded_with_trl(name, shared, run):
    case = json.loads((shared / "cases" / "curves" / f"{name}.json").read_text())
    section = {"loss": "mode", "beta": "mode"}
    settings = [f"{section.get(key, 'train')}.{key}={value}" for key, value in case["settings"].items()]
    result = run(
        f"mode={case['mode']}",
        f"model.path={case['model']}",
        *settings,
        "data.shuffle=false",
        *(["mode.balance=false"] if case["mode"] == "kto" else []),
        "train.schedule=constant",
        rows=case["rows"],
    )
    assert result.summary["layout"] == "packed"
    assert result.curve("train/loss") == pytest.approx(case["expected"]["loss"], rel=2e-3)
    assert result.curve("train/grad_norm") == pytest.approx(case["expected"]["grad_norm"], rel=2e-3)
