"""What `exact` and `math` take for a completion's answer, and for a row's."""

from dataclasses import replace

import pytest

from data.errors import UserError
from data.tokens.completion_text import Reasoning
from tests.episodes import turn_of
from tests.trainers.rewards.samples import make_episode
from trainers.rewards.answers import KnownAnswer
from trainers.rewards.equality import MathEquality
from trainers.rewards.equality_worker import is_equal
from trainers.rewards.exact import is_exact
from trainers.rewards.terms import Skipped

WORKED = "She sold 48/2 = <<48/2=24>>24 clips, so the answer is not 24, and $5 or $6 is no price.\n#### 72"
HARMONY = "<|channel|>analysis<|message|>Is it \\boxed{5}?<|end|><|start|>assistant<|channel|>final<|message|>"


class MathHere(MathEquality):
    """Compares in this process."""

    _compare = staticmethod(is_equal)


def grade(compare, text, answer):
    return KnownAnswer("answer", compare, Reasoning())([make_episode(text, answer=answer)])[0]


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("<think>Perhaps \\boxed{5}.</think>I count 7.", "7", "5"),
        ("[THINK]<answer>5</answer>[/THINK]7", "7", "5"),
        ("<|channel>thought\n#### 5\n<channel|>It is 7", "7", "5"),
        ("<reasoning>\\boxed{5}</reasoning>\n<answer>7</answer>", "7", "5"),
        ("<|begin_of_thought|>\\boxed{5}<|end_of_thought|><|begin_of_solution|>7<|end_of_solution|>", "7", "5"),
        ("So \\boxed{5}?\n</think>\n\nNo: 7", "7", "5"),
        (HARMONY + "Oslo", "Oslo", "5"),
        ("\\boxed{3}, or rather \\boxed {4}", "4", "3"),
        ("\\boxed{3}, or rather <answer>4</answer> after 2 tries", "4", "3"),
        ("<answer>3</answer>\n#### 4", "4", "3"),
        ("#### 3\nNo, \\boxed{4}", "4", "3"),
        ("<answer>3</answer> No. <answer>4</answer>", "4", "3"),
        ("<answer>We get \\boxed{4} in 3 steps</answer>", "4", "3"),
        ("<answer>3 rows of 6 make 18.</answer>", "18", "3"),
        ("It is \\boxed{4}, in \\boxed{} as asked, and \\boxed{3", "4", "3"),
        ("#### 6!", "6", "720"),
        ("<answer>**6**!</answer>", "6", "720"),
        ("<answer>6!</answer>", "6!", "5!"),
        ("#### 18\nIt took 2 tries.", "18", "2"),
        ("#### 18 apples in 2 boxes", "18", "2"),
        ("#### 18 (9 * 2)", "18", "2"),
        ("#### 18. It took 2 tries.", "18", "2"),
        ("#### 9 * 2 = 18", "18", "9"),
        ("#### $1,200", "Six boxes.\n#### 1200", "200"),
        ("Work.\n#### __18__ ####", "18", "17"),
        ("#### 18\n\n#### Check 2 ways\nBoth agree.", "18", "2"),
        ("#### Step 1\nAdd them up to get $72.", WORKED, "1"),
        ("#### Final Answer\n\n**18**\n\nIt took 2 tries.", "18", "2"),
        ("The answer is 18 dollars. It took 2 tries.", "18", "2"),
        ("**Final answer:** 18\nIt took 2 tries.", "18", "2"),
        ("The answer is 18 because it doubles 9.", "18", "9"),
        ("\\boxed{18 \\text{ cm}^2}", "18", "2"),
        ("\\boxed{x = 5}", "5", "6"),
        ("\\boxed{10,\\!080}", "10080", "80"),
        ("\\boxed{90^\\circ}", "90", "9"),
        ("\\boxed{2\\pi}", "2\\pi", "2"),
        ("\\boxed{x+3}", "x + 3", "3"),
        ("\\boxed{\\dfrac{1}{\\sqrt{2^{3}}}} by step 3", "\\frac{1}{\\sqrt{2^{3}}}", "3"),
        ("<answer>\na - 2b\n</answer>", "a - 2b", "a + 2b"),
        ("<answer>\\left( 3, \\frac{\\pi}{2} \\right)</answer>", "(3,\\frac{\\pi}{2})", "3"),
        ("<answer>\\text{Evelyn}</answer>", "\\text{Evelyn}", "\\text{Carla}"),
        ("\\boxed{\\text{Oslo}}", "oslo", "Bergen"),
        ("**Oslo**.", "Oslo", "Bergen"),
        ("**Answer: Oslo**", "Oslo", "Bergen"),
        ('The answer is "St. Louis".', "St. Louis", "Louis"),
        ("Answer: Oslo. Bergen is smaller.", "Oslo", "Bergen"),
        ("#### Oslo\nIt took 2 tries.", "Oslo", "2 tries"),
        ("#### C#", "C#", "Java"),
        ("<answer>Apollo 11</answer>", "Apollo 11", "Apollo 12"),
        ("A is too small.\nAnswer: B", "B", "A"),
        ("The correct answer is (B) 12 apples.", "B", "C"),
        ("B) A tall tree", "(B)", "A"),
        ("\\boxed{\\textbf{(B)}\\ 12}", "B", "C"),
        ("Lisboa", ["Lisbon", "Lisboa"], ["Porto"]),
        ("\\boxed{1,3}", ["$1,3$"], ["3"]),
        ("It is 7", [6, 7.0], [8]),
        ("It is 7", '["seven", "7"]', '["8", "eight"]'),
        ("seven", "['7', 'seven']", "['7']"),
        ("\\boxed{[0, 1]}", "[0,1]", "[0,2]"),
        ("\\boxed{1}", "[1]", "[0, 1]"),
        ("0.00001", 1e-5, 1e-4),
        ("['a', 'b']", "['a', 'b']", "['b', 'a']"),
        ('\\boxed{["x","y"]}', '["x","y"]', '["x","z"]'),
        ("**Answer:**\n\n\\[\n18\n\\]\nIt took 2 tries.", "18", "2"),
        ("Final answer:\n$$\n18\n$$", "18", "8"),
        ("The answer is:\n\\[\n\\frac{1}{2}\n\\]", "\\frac{1}{2}", "2"),
        ("Answer:\n\\[\\begin{aligned}\nx &= 9 + 9 \\\\\n&= 18\n\\end{aligned}\\]", "18", "9"),
        ("Answer:\n1. She has 9 eggs.\n2. She doubles them.\nSo she has 18 eggs.", "18", "1"),
        ("<answer>\n1. She has 9 eggs.\n2. She doubles them.\nSo she has 18 eggs.</answer>", "18", "1"),
        ("Answer:\n48 / 2 = 24\n48 + 24 = 72", "72", "24"),
        ("Answer: 9 * 2 = 18\nThen 18 + 4 = 22\nShe has 22 eggs.", "22", "18"),
        ("Answer: 9 * 2 = 18\nCheck: 18 / 2 = 9", "18", "9"),
        ("Answer: B\nThis answer is based on the map.", "B", "A"),
        ("The answer is Paris. I hope this answer is helpful!", "Paris", "helpful"),
        ("Answer: 18\nI hope the answer is helpful for your 2 kids", "18", "2"),
        ("Answer: B\nNo, the answer is C.", "C", "B"),
        ("At first the answer is 20. But she gives 2 away, and has 18.", "18", "20"),
        ("The answer is 20. Wait, she gives 2 away, so she has 18.", "18", "20"),
        ("The answer is 20. But she gives 2 away, so she has 18.", "18", "20"),
        ("Answer: 18\nShe had 20 but lost some, so she is 2 short.", "18", "2"),
        ("The answer is 18. However, 2 are brown.", "18", "2"),
        ("\\boxed{14}\n\n#### ✅ Check 2 ways", "14", "2"),
        ("\\boxed{14}\n\n#### (2) Check\nIt fits.", "14", "2"),
        ("#### 1.1 Add\n3+4=7\nSo we get 14.", "14", "1.1"),
        ("#### 1.5 hours\nIt took 2 tries.", "1.5", "2"),
        ("<answer>18</answer>\nIt is in <answer> tags, as in rule 2.", "18", "2"),
        ("<answer>18 eggs in 2 days</answer>", "18", "2"),
        ("\\boxed{18 \\text{ eggs in 2 days}}", "18", "2"),
        ("The answer is 18 apples in 2 boxes.", "18", "2"),
        ("Answer: 18 (9 * 2)", "18", "2"),
        ("#### 18; 2 were left", "18", "2"),
        ("#### 18, not 20", "18", "20"),
        ("#### 18 a day for 2 days", "18", "2"),
        ("#### 3 rows of 6 make 18", "18", "3"),
        ("#### Rs. 18\nIt took 2 tries.", "18", "2"),
        ("#### ¥18", "18", "8"),
    ],
)
@pytest.mark.parametrize("compare", [is_exact, MathHere()], ids=["exact", "math"])
def test_both_graders_find_the_final_answer(compare, text, right, wrong):
    assert (grade(compare, text, right), grade(compare, text, wrong)) == (1, 0)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think>So far \\boxed{5}, but", "5"),
        ("<think>Hm</think>\\boxed{5}<think>Or not", "5"),
        ("<think>\\boxed{5}</think>", "5"),
        ("[THINK]It is 5", "5"),
        ("<|channel|>analysis<|message|>It is 5", "5"),
        ("Answer: A or B", "A"),
        ("Answer: A, B, C", "A"),
        ("A) one B) two", "A"),
        ("A tall tree", "A"),
        ("Not Paris", "Paris"),
        ("", "0"),
        ("The answer is Paris. No, that answer is wrong.", "Paris"),
        ("<answer>5, 6 or 7</answer>", "7"),
        ("#### 18 (or 20)", "18"),
        *(("<answer>9 eggs for 18 dollars</answer>", number) for number in ("9", "18")),
    ],
)
@pytest.mark.parametrize("compare", [is_exact, MathHere()], ids=["exact", "math"])
def test_unfinished_reasoning_and_several_guesses_are_no_answer(compare, text, answer):
    assert grade(compare, text, answer) == 0


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        ("3 + 4 is 7.", "7", True),
        ("Answer: 3 and 4 are to be added.\nThat makes 7.", "7", True),
        ("It is 7, not 8", "7", False),
        ("It is 7 or 8", "8", False),
        ("17", "7", False),
        ("-7", "7", False),
        ("10-7", "7", True),
        ("So 1,200.0 in all", "Six boxes. #### 1200", True),
        (r"\boxed{\frac{1}{2}}", "2", False),
        (r"\boxed{\sqrt{3}}", "3", False),
        (r"\boxed{3!}", "3", False),
        (r"\boxed{1, 3}", "3", False),
        ("4 or #### 3/4", "4", False),
        ("-$7", "7", False),
        ("−7", "-7", True),
        ("About .5 kg", "0.5", True),
        (r"\boxed{1{,}200}", "1200", True),
        (" paris. ", "Paris", True),
        *((rf"\boxed{{18{unit}}}", "18", True) for unit in (r"\,\text{cm}", r"~\text{kg}", r"\text{ L}", r"^\circ C")),
        (r"\boxed{\displaystyle 18}", "18", True),
        (r"\boxed{1\,200}", "1200", True),
        (r"\boxed{+5}", "5", True),
        (r"\boxed{2A}", "2", False),
        ("#### 20°C", "20", True),
    ],
)
def test_exact_compares_numbers_by_value(text, answer, right):
    assert grade(is_exact, text, answer) == right


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        ("48 and 24 make 72.", WORKED, True),
        ("It is 24", WORKED, False),
        ("The answer could be 3.\n#### 72", WORKED, True),
        ("In all, 1200 dollars", "Six boxes.\n#### 1,200", True),
        ("It falls to -3 degrees", "#### -3", True),
        ("It falls to 3 degrees", "#### -3", False),
        (r"So \boxed{0.5}, by step 3", r"\frac{1}{2}", True),
        (r"So $\frac{\sqrt{8}}{2}$", r"\sqrt{2}", True),
        (r"<answer>\frac{\sqrt{8}}{2}</answer>", r"\sqrt{2}", True),
        ("<answer>\n-q + p\n</answer>", "p - q", True),
        ("Answer: $0.5$\nIt took 2 tries.", r"\frac{1}{2}", True),
        (r"\boxed{2}", r"2\pi", False),
        (r"2\pi", "2", False),
        (r"\boxed{3!}", "6", True),
        (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", True),
        (r"\boxed{1}", "xy + 1", False),
        ("5", r"Adding gives $\boxed{5}$ in 2 steps.", True),
        ("18", "18 dollars", True),
        ("$18", "18", True),
        ("A: 18", "18", True),
        ("Work.\n#### **18**", "18", True),
        ("Work.\n#### 2*3*4", "24", True),
        ("Work.\n#### 18%", "18", True),
        ("Work.\n#### 18€", "18", True),
        ("It is 25%", "25%", True),
        ("It is 26%", "25%", False),
        (r"\boxed{25%}", "25%", True),
        (r"So \boxed{12.5\%}", r"12.5\%", True),
        (r"So \boxed{12.5\%}", r"13\%", False),
        (r"It is $18\%$.", "18", True),
        ("The answer is 18.\n\n#### Check\nAll good.", "18", True),
        (r"\boxed{1}, or rather \boxed {\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt{2}}", True),
        ("1", r"\frac{1}{", False),
    ],
)
def test_math_compares_answers_as_mathematics(text, answer, right):
    assert grade(MathHere(), text, answer) == right


def test_a_completion_that_reached_the_limit_is_never_correct():
    whole = make_episode("\\boxed{18}", answer=18)
    assert KnownAnswer("answer", is_exact, Reasoning())(
        [whole, replace(whole, turns=[turn_of([1, 2], finished=False)])]
    ) == [1, 0]


@pytest.mark.parametrize(
    ("column", "row"),
    [
        ("rule.truth", {"rule": {"style": "5", "truth": "4"}}),
        ("rule.truth", {"rule": '{"truth": 4}'}),
        ("rule.truth", {"rule.truth": "4", "rule": {"truth": "5"}}),
        ("rule.all.1", {"rule": {"all": ["5", "4"]}}),
    ],
)
def test_dots_in_the_column_reach_into_an_object(column, row):
    assert KnownAnswer(column, is_exact, Reasoning())([make_episode("4", **row), make_episode("5", **row)]) == [1, 0]


def test_a_blank_answer_does_not_apply_and_a_wrong_column_is_refused():
    term = KnownAnswer("rule.truth", is_exact, Reasoning())
    blank = [None, {"truth": None}, {"truth": " "}, {"truth": []}]
    assert term([make_episode("None", rule=rule) for rule in blank]) == [Skipped("the row has no answer")] * 4
    with pytest.raises(UserError, match=r"has no 'truth', only \['style'\]"):
        term([make_episode("4", rule={"style": "4"})])
    with pytest.raises(UserError, match=r"as rule\.truth\.FIELD"):
        term([make_episode("4", rule={"truth": {"value": 4}})])
