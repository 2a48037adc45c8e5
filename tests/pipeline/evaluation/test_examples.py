from tests.data.samples import pair
from tests.support import write_rows


def test_a_pair_of_equal_lengths_is_in_neither_group_by_length(run, tmp_path):
    rows = [pair("Q", "long", "x"), pair("Q", "ab", "cd"), pair("Q", "x", "long"), pair("R", "x", "long")]
    summary = run("train.max_steps=1", f"data.eval_path={write_rows(tmp_path / 'held-out.jsonl', rows)}").summary
    assert {name: group["pairs"] for name, group in summary["by_length"].items()} == {"longer": 1, "shorter": 2}
