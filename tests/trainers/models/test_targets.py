import math

import pytest
from peft import PeftModel

from data.errors import UserError
from tests.tiny import saved
from tests.trainers.architectures import build
from tests.trainers.models.test_published import QUICK, assert_scores_as_trained, held_out
from trainers.models.targets import choose_targets

LLAMAS = "model.lora.targets=[q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj]"
ATTENTION = {f"self_attn.{name}_proj" for name in "qkvo"}
EXPERTS = {"experts.gate_up_proj", "experts.down_proj"}
SHARED = {f"shared_expert.{name}_proj" for name in ("gate", "up", "down")}
DELTA_NET = {f"linear_attn.{name}" for name in ("in_proj_qkvz", "in_proj_ba", "out_proj")}
DENSE = {f"feed_forward.{name}_proj" for name in ("gate", "up", "down")}


def changed(before, after):
    """The names, within a block, of the weights that differ."""
    names = [name for name, weight in before.state_dict().items() if not weight.equal(after.state_dict()[name])]
    return {".".join(name.removesuffix(".weight").split(".")[-2:]) for name in names}


@pytest.mark.parametrize(
    ("family", "targets", "expected"),
    [
        ("qwen3_next", (), ATTENTION | EXPERTS | SHARED | DELTA_NET),
        ("qwen3_next", (LLAMAS,), ATTENTION | EXPERTS | SHARED),
        ("mixtral", (LLAMAS,), ATTENTION | EXPERTS),
        ("llama4_text", (), ATTENTION | EXPERTS | SHARED),
        ("gpt_oss", ("model.lora.targets=[up_proj]",), {"experts.gate_up_proj"}),
        ("falcon_h1", (), ATTENTION | DENSE | {"mamba.in_proj"}),
        ("mistral3", ("model.lora.targets=[v_proj]",), {"self_attn.v_proj"}),
    ],
)
@pytest.mark.slow
def test_lora_changes_what_it_says_and_its_adapter_loads_again(family, targets, expected, run, pairs, tmp_path, capsys):
    source = saved(model := build(family), tmp_path / "source")
    usual = ("model.lora.rank=2", *targets, *QUICK, *held_out(pairs))
    result = run(f"model.path={source}", *usual)
    assert changed(model, type(model).from_pretrained(result.folder / "model")) == expected
    assert result.summary["adapted"].keys() == expected
    assert f" {min(expected)}" in capsys.readouterr().out.partition("LoRA adapts")[2]
    assert_scores_as_trained(PeftModel.from_pretrained(model, result.folder / "adapter"), result)
    again = run(f"model.path={result.folder / 'adapter'}", *usual)
    assert again.summary["adapted"] == result.summary["adapted"] and again.curve() == pytest.approx(
        [math.log(2)], abs=1e-4
    )
    assert again.summary["eval_before"]["logps/chosen"] == pytest.approx(result.summary["eval"]["logps/chosen"])


def test_a_usual_name_that_the_model_lacks_is_a_warning_unless_nothing_is_left(run, tmp_path, caplog):
    usual = (f"model.path={saved(build('phi'), tmp_path / 'source')}", "model.lora.rank=2", *QUICK)
    assert run(*usual, "model.lora.targets=[q_proj,up_proj]").summary["adapted"] == {"self_attn.q_proj": 2}
    assert "nothing like up_proj" in caplog.text
    with pytest.raises(UserError, match="no layer up_proj"):
        run(*usual, "model.lora.targets=[up_proj]")


def test_a_full_name_may_be_that_of_the_language_model_alone_and_a_towers_layer_is_passed_over(caplog):
    chosen = choose_targets(build("qwen3_5"), ["model.layers.1.self_attn.q_proj", "linear_fc1"])
    assert [target.name for target in chosen] == ["model.language_model.layers.1.self_attn.q_proj"]
    assert "text never reaches linear_fc1" in caplog.text
