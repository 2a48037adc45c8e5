import os

import pytest

from pipeline.runs.tracking import require_trackers
from tests.pipeline.trackers.reading import start
from tests.support import configure

JUDGE = ("mode=grpo", "reward=judge", "reward.url=http://127.0.0.1:1/v1", "reward.model=wise")


@pytest.mark.parametrize("asked", [False, True])
def test_a_tracker_gets_samples_and_inline_text_only_under_log_samples(tmp_path, asked):
    texts = ("reward.rubric=Merger", "+data.template_options.persona='You are Ada'", "+data.template_options.mood=calm")
    source = "+data.sources.mine.path='https://me:hunter2@files.invalid/rows.jsonl?token=hunter2'"
    trackers = start(tmp_path, "trackers=[tensorboard]", *JUDGE, *texts, source, *["log_samples=true"] * asked)
    trackers.table(1, "replies", [{"prompt": "Salary?"}])
    trackers.finish("finished")
    (written,) = (file.read_bytes() for file in (tmp_path / "tensorboard").iterdir())
    assert [text in written for text in (b"Salary", b"Merger", b"are Ada")] == [asked] * 3
    assert b"calm" in written and b"https://files.invalid/rows.jsonl" in written and b"hunter2" not in written


def test_the_libraries_report_nothing_to_their_makers(monkeypatch):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    seen = []
    monkeypatch.setattr("pipeline.runs.tracking.import_module", lambda name: seen.append(dict(os.environ)))
    with pytest.raises(ValueError, match="cannot be imported"):
        require_trackers(configure("trackers=[mlflow]", "wandb.mode=offline"))
    assert (seen[0]["MLFLOW_DISABLE_TELEMETRY"], seen[0]["WANDB_ERROR_REPORTING"]) == ("true", "false")
