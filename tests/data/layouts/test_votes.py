"""Labels and winners, as people and their tools write them."""

import pytest

from conf.schema import Columns, Source, Votes
from data.errors import UserError
from tests.data.samples import END, labelled, write_jsonl


def voted(votes, column="winner", names=("response_a", "response_b")):
    return [{"prompt": "Q", names[0]: "a", names[1]: "b", column: vote} for vote in votes]


@pytest.fixture
def winners(texts):
    return lambda *args, **settings: "".join(better.removesuffix(END) for _, better, _ in texts(*args, **settings))


@pytest.fixture
def labels(load):
    return lambda given, **settings: load([labelled("a", vote) for vote in given], "labels", **settings).column("label")


def test_the_usual_votes_need_no_map(labels):
    good = ["👍", "👍🏽", "👍\ufe0f", "Up", "thumbs_up", "Thumbs-Up", ":thumbsup:", "GOOD", "like", 1, "+1", "1,0"]
    bad = ["👎", "👎🏿", "down", "thumbs down", " bad", "dislike", -1, "-1", "−1", -1.0]
    assert labels(good + bad) == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize("view", ["labels", "targets"])
def test_blank_votes_are_dropped_and_counted_however_many(view, load, caplog):
    summary = load([labelled("a", vote) for vote in ("", None, " ", float("nan"), "up")], view).summary()
    assert (summary["examples"], summary["dropped"]) == (1, {"blank label": 4})
    assert "4 blank label (first at" in caplog.text


def test_a_row_without_its_label_key_is_a_blank_vote(load):
    rows = [{"prompt": "Q", "completion": "a"}, labelled("b", 1), labelled("c", 0)]
    assert load(rows, "labels").summary()["dropped"] == {"blank label": 1}


def test_a_prompt_to_sample_from_needs_no_vote(load):
    assert len(load([labelled("a", "")], "prompts")) == len(load(voted(["tie"]), "prompts")) == 1


def test_kto_finds_its_labels_in_a_vote_column(load):
    rows = [{"prompt": "Q", "completion": "a", "vote": vote} for vote in ("up", "down")]
    assert load(rows, "labels").column("label") == [True, False]


def test_zero_beside_minus_one_stops_the_run_until_it_has_a_meaning(labels):
    with pytest.raises(UserError, match=r"line 3.*0 and -1.*votes\.skip=\[0\].*votes\.bad=\[0,-1\]"):
        labels([1, 0, -1])
    assert labels([1, 0, -1], votes=Votes(skip=["0"])) == [True, False]
    assert labels([1, 0, -1], votes=Votes(good=["1"], bad=["0", "-1"])) == [True, False, False]


def test_one_star_is_no_approval_once_stars_are_listed(labels):
    with pytest.raises(UserError, match=r"line 2: unknown label 1 in 'label'.*data\.votes\.good"):
        labels([5, 1], votes=Votes(good=["4", "5"]))
    assert labels([5, 1, 3, "yes"], votes=Votes(good=["5"], bad=["1"], skip=["3"])) == [True, False, True]


def test_a_changed_map_misses_the_cache(load, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [labelled("a", "x")])
    maps = (Votes(good=["x"]), Votes(bad=["x"]))
    assert [load(file, "labels", votes=votes).column("label") for votes in maps] == [[True], [False]]


def test_a_winner_in_every_spelling(winners):
    votes = ["A", "b", "model_a", "Model B", "response_a", "Response 2", "left", "right", 1, "2.0"]
    assert winners(voted(votes)) == "ab" * 5


@pytest.mark.parametrize("view", ["pairs", "labels", "targets"])
def test_ties_are_dropped_by_design(view, load):
    rows = voted(["tie", "tie (bothbad)", "both_bad", "Draw", "", "A"])
    assert load(rows, view, max_dropped=0).summary()["dropped"] == {"tie": 4, "blank vote": 1}


def test_a_winner_of_0_or_1_is_read_only_by_the_columns_numbers_or_a_map(winners, tmp_path):
    with pytest.raises(UserError, match=r"line 2: unknown winner 0.*data\.votes\.a"):
        winners(voted([1, 0]))
    assert winners(voted([1, 0]), votes=Votes(a=["0"], b=["1"])) == "ba"
    file = write_jsonl(tmp_path / "a.jsonl", voted([1, 0], "better_id", ("response_0", "response_1")))
    columns = Columns(response_a="response_0", response_b="response_1", winner="better_id")
    assert winners(Source(path=str(file), columns=columns)) == "ba"


def test_helpsteers_sign_is_known_and_anothers_is_stated(winners, load, caplog):
    assert winners(voted([1, -3, 0, 2], "overall_preference")) == "bab"
    assert "signed preference" not in caplog.text
    assert winners(voted([1, -3, 0, 2], "preference")) == "bab"
    assert "3 rows have a signed preference, read as negative for the first" in caplog.text


def test_a_preference_without_a_sign_names_the_winner(winners):
    assert winners(voted([1, 2, "A"], "preference")) == "aba"


@pytest.fixture
def mapped(tmp_path):
    def source(votes, first, second):
        file = write_jsonl(tmp_path / "a.jsonl", voted(votes, names=(first, second)))
        return Source(path=str(file), columns=Columns(response_a=first, response_b=second))

    return source


def test_the_number_in_a_models_name_is_not_its_sides(winners, mapped):
    assert winners(mapped([2, 1, "llama2"], "llama2", "qwen1")) == "baa"
    assert winners(mapped([0, 1], "r0 text", "r1 text")) == "ab"


def test_a_vote_that_could_name_either_side_is_refused(winners, mapped):
    with pytest.raises(UserError, match=r"unknown winner 'a'.*data\.votes\.a"):
        winners(mapped(["a", "b"], "b", "a"))
    assert winners(mapped(["a", "b"], "b", "a"), votes=Votes(a=["b"], b=["a"])) == "ba"


@pytest.mark.parametrize("votes", [Votes(good=["3", "4"], bad=["3.0"]), Votes(a=["3"], b=["3"])])
def test_a_vote_that_is_listed_with_opposite_meanings_is_refused(votes, labels):
    with pytest.raises(UserError, match=r"'3' is in data\.votes\.\w+ and in data\.votes"):
        labels([3], votes=votes)


def test_a_flag_for_the_first_completion_alone_is_refused_with_a_remedy_that_works(winners):
    rows = voted([1, 0], "winner_model_a")
    with pytest.raises(UserError, match=r"data\.columns\.winner=winner_model_a data\.votes\.a=1 data\.votes\.b=0"):
        winners(rows)
    assert winners([row | {"winner_tie": 0} for row in rows]) == "ab"


def test_that_flag_can_be_mapped_as_the_winner(winners, tmp_path):
    path = write_jsonl(tmp_path / "flags.jsonl", voted([1, 0], "winner_model_a"))
    source = Source(path=str(path), columns=Columns(winner="winner_model_a"))
    assert winners(source, votes=Votes(a=["1"], b=["0"])) == "ab"
