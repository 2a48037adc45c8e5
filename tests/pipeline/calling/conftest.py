import pytest

import preftune
from tests.support import pair_rows


@pytest.fixture
def call(tmp_path, monkeypatch):
    """Calls preftune.train, or the function `by`, for two steps of the tiny model on 8 pairs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))

    def start(*overrides, by=preftune.train, **keywords):
        usual = ["model=tiny", "train.lr=1e-3", "train.precision=fp32", "train.show_replies=0", "train.batch_size=4"]
        usual += ["train.epochs=1", "train.layout=padded", f"cache_dir={tmp_path / 'cache'}"]
        usual += ["data.eval_fraction=0"] if by is not preftune.evaluate else []
        usual += ["sampling.max_new_tokens=3", "mode.samples=2"] if "mode=grpo" in overrides else []
        return by(*usual, *overrides, **{"data": pair_rows(8)} | keywords)

    return start
