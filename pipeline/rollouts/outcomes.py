"""What became of some episodes: their metrics, warnings about those that were cut short, and one to read."""

import time
from collections.abc import Sequence
from statistics import fmean

from data.episodes import Episode
from data.errors import Halted
from pipeline.process.console import say
from pipeline.reporting.transcripts import transcript
from pipeline.runs.run import Run
from pipeline.runs.summary import Metrics
from trainers.agents.driver import TIMED_OUT
from trainers.agents.session import REJECTED, TOO_LONG, TOO_MANY_TURNS

_SHOW_SECONDS = 60  # between two episodes on the console
_SHOWN_CHARACTERS = 300  # of a message
_WARNINGS = {
    TIMED_OUT: "A call took longer than agent.timeout, so its episode ended as unfinished. episodes/timed_out shows "
    "how often. Raise it if the tool is only slow.",
    TOO_LONG: "An episode outgrew data.max_length, and ended as unfinished. episodes/too_long shows how often. "
    "Shorten the tools' results, or raise it.",
    REJECTED: "The chat template refused an episode's messages, so it ended as unfinished. The samples show which.",
}


def agent_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Turns and calls for an episode, the shares of calls that failed, and the shares of episodes cut short."""
    if not (traces := [episode.trace for episode in episodes if episode.trace]):
        return {}
    calls = sum(trace.calls for trace in traces)
    metrics = {"turns": fmean(len(episode.turns) for episode in episodes), "tools/call_frequency": calls / len(traces)}
    metrics["tools/failure_frequency"] = sum(trace.errors for trace in traces) / max(calls, 1)
    metrics["tools/malformed_frequency"] = sum(trace.malformed for trace in traces) / max(calls, 1)
    metrics["episodes/failed"] = fmean(trace.failure is not None for trace in traces)
    endings = {"timed_out": TIMED_OUT, "too_long": TOO_LONG, "out_of_turns": TOO_MANY_TURNS}
    return metrics | {f"episodes/{name}": fmean(t.ending == ending for t in traces) for name, ending in endings.items()}


def check_episodes(run: Run, episodes: Sequence[Episode], *, are_first: bool) -> None:
    """Warn once of each kind of trouble. If none of a run's first episodes works, the user's code is at fault."""
    traces = [episode.trace for episode in episodes if episode.trace]
    failures = [trace.failure for trace in traces if trace.failure]
    key = "agent.function" if run.config.agent.function else "agent.environment"
    if are_first and len(failures) == len(traces):
        raise Halted(f"{key} failed in every episode: {failures[0].rstrip('.')}. Fix it.")
    if failures:
        run.warn_once(f"{key} failed in an episode, which gets no reward", f": {failures[0].rstrip('.')}.")
    for ending in sorted(_WARNINGS.keys() & {trace.ending for trace in traces}):
        run.warn_once(_WARNINGS[ending])
    if are_first and not any(episode.turns for episode in episodes):
        raise Halted(
            "No episode has had a turn of the model. Check that the prompts fit data.max_length and suit the chat "
            "template, and that an agent.function sends its requests to the base_url that it is given."
        )


class EpisodeDisplay:
    """Prints the first episode of the first batch, and then that of a batch every minute."""

    def __init__(self, run: Run) -> None:
        self.is_on, self._shown = run.config.train.show_replies > 0, -float("inf")
        self._has_reward = run.config.has_reward

    def __call__(self, when: str, episodes: Sequence[Episode]) -> None:
        if not self.is_on or time.monotonic() - self._shown < _SHOW_SECONDS:
            return
        self._shown, episode = time.monotonic(), episodes[0]
        reward = "no reward" if episode.reward is None else f"a reward of {episode.reward:g}"
        say(f"An episode of {when}{f', with {reward}' * self._has_reward}:", "bold")
        messages = episode.trace.messages if episode.trace else None
        for role, text in transcript(episode.prompt, episode.text, messages):
            shown = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]} [...]"
            say(f"  {role}: {shown}".replace("\n", "\n    "), None if role == "assistant" else "dim")
