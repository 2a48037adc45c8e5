from itertools import count

import pytest

from tests.support import pair_rows, run_in_process, write_rows


@pytest.fixture
def pairs(tmp_path):
    return write_rows(tmp_path / "pairs.jsonl", pair_rows(16))


@pytest.fixture
def run(tmp_path, pairs):
    """Trains the tiny model on 16 pairs in this process, unless the overrides say otherwise."""
    numbers = count()

    def start(*overrides, folder=None, rows=None):
        number = next(numbers)
        path = pairs if rows is None else write_rows(tmp_path / f"rows-{number}.jsonl", rows)
        local = not any(item.startswith("data=") for item in overrides)
        data = ["data=local", f"data.path={path}", "data.eval_fraction=0"] if local else []
        usual = ["model=tiny", *data, "train.lr=1e-3", "train.precision=fp32", "train.show_replies=0"]
        folder = tmp_path / (folder or f"run-{number}")
        return run_in_process(folder, *usual, f"cache_dir={tmp_path / 'cache'}", *overrides)

    return start
