import pytest

from data.errors import UserError
from pipeline.process.launch import apply_launch_settings
from tests.pipeline.whole_job import whole_job
from tests.support import configure


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("USE_FSDP", "true"),
        ("USE_DEEPSPEED", "true"),
        ("MIXED_PRECISION", "fp8"),
        ("DYNAMO_BACKEND", "INDUCTOR"),
        ("GRADIENT_ACCUMULATION_STEPS", "4"),
    ],
)
def test_a_launch_setting_that_is_not_supported_is_refused(name, value, monkeypatch):
    monkeypatch.setenv(f"ACCELERATE_{name}", value)
    with pytest.raises(UserError, match=r"Launch with|Leave out"):
        apply_launch_settings(configure())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_launchers_precision_is_honoured_unless_the_config_names_another(precision, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision)
    apply_launch_settings(config := configure())
    assert config.train.precision == precision
    with pytest.raises(UserError, match="does not go with"):
        apply_launch_settings(configure(f"train.precision={'fp16' if precision == 'bf16' else 'bf16'}"))


def test_a_job_stops_at_a_launch_setting_that_is_not_supported(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    with pytest.raises(SystemExit, match="1"):
        whole_job(tmp_path)
    assert "Leave out --gradient_accumulation_steps" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
