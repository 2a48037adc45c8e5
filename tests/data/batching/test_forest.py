from hypothesis import given
from hypothesis import strategies as st

from data.batching.forest import build_forest

# Of three tokens, so that they often begin alike, repeat, or are each other's beginning.
sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7), min_size=1, max_size=8)


def lineages(forest):
    """For each place, the places from its root to it."""
    return [s.path[: at + 1].tolist() for s in forest.segments for at in range(s.depth, len(s.path))]


@given(sequences)
def test_a_forest_holds_each_beginning_once_and_a_path_spells_its_sequence(given):
    forest, row, paths = build_forest(given)
    assert [[row[place] for place in path] for path in paths] == given
    beginnings = {tuple(sequence[:size]) for sequence in given for size in range(1, len(sequence) + 1)}
    assert sorted(tuple(row[place] for place in line) for line in lineages(forest)) == sorted(beginnings)
    assert [line[-1] for line in lineages(forest)] == list(range(forest.size))
    assert forest.positions.tolist() == [len(line) - 1 for line in lineages(forest)]
    assert len(forest.segments) <= len(given)


@given(sequences, st.sets(st.integers(0, 50)))
def test_cutting_moves_no_token_and_ends_a_segment_where_it_is_asked_to(given, places):
    forest = build_forest(given)[0]
    places &= set(range(forest.size))
    cut, unbranched = forest.cut_after(places), forest.cut_at_branches()
    assert lineages(cut) == lineages(unbranched) == lineages(forest)
    assert {segment.last for segment in cut.segments} == places | {segment.last for segment in forest.segments}
    assert {segment.parent for segment in unbranched.segments} <= {None, *(s.last for s in unbranched.segments)}
