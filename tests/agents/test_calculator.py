from trainers.agents.calculator import calculate


def test_a_number_may_have_either_sign():
    assert [calculate(text) for text in ("+5", "3*(+2)", "-+1.5", "2 - +3")] == ["5", "6", "-1.5", "-1"]
