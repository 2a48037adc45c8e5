from tests.agents.scripted import call, play, results


def test_the_user_is_told_once_what_a_tool_raised_and_the_model_gets_trls_text(caplog):
    def look_up():
        """Looks it up."""
        raise KeyError("x")

    (episode,) = play([call("look_up"), call("look_up"), call("invented"), "Done."], tools=[look_up])
    assert results(episode)[:2] == [str({"error": "'x'"})] * 2
    (warning,) = caplog.messages
    assert warning.startswith(f"The tool look_up raised KeyError ({__file__}, line ") and "): 'x'. " in warning
