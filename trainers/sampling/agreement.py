"""Checks that a server holds the policy's weights, by comparing log-probabilities of a few tokens that it sampled."""

from dataclasses import dataclass
from statistics import fmean

from data.episodes import Turn
from data.examples import Example, Response
from trainers.scoring.loaded import LoadedModel
from trainers.scoring.tokens import completion_log_probs

# In nats per token, at a temperature of 1 or more.
_TOLERANCE = {True: 0.005, False: 0.1}  # by whether both sides compute in fp32
_OUTLIER = 0.5  # the cap on one token's difference, since rounding may route a token to other experts
_MIN_CHANGE = 1e-3  # if the policy's log-probabilities change this much, the server's cannot stay bit-identical


@dataclass
class Probe:
    """The server's completions of the probe prompt, and the policy's log-probabilities of their tokens."""

    turns: list[Turn]
    policy_log_probs: list[list[float]]

    @classmethod
    def of(cls, turns: list[Turn], policy: LoadedModel, temperature: float) -> "Probe":
        """Score the server's turns with the policy. All ranks must call this."""
        example = Example(turns[0].input.ids, [Response(turn.ids) for turn in turns])
        scores = completion_log_probs(policy.executor, [example], temperature)
        return cls(turns, [part.tolist() for part in scores.split([len(turn.ids) for turn in turns])])

    def distance(self, turns: list[Turn]) -> float:
        """The mean difference between the server's and the policy's log-probabilities, over the tokens that match."""
        gaps = []
        for known, values, turn in zip(self.turns, self.policy_log_probs, turns, strict=True):
            for expected, token, ours, theirs in zip(known.ids, turn.ids, values, turn.logprobs, strict=True):
                if token != expected:
                    break
                gaps.append(min(_OUTLIER, abs(ours - theirs)))
        return fmean(gaps or [_OUTLIER])

    def change_since(self, earlier: "Probe") -> float:
        """The mean change in the policy's log-probabilities of the same tokens."""
        pairs = zip(self.policy_log_probs, earlier.policy_log_probs, strict=True)
        return fmean(abs(now - then) for both in pairs for now, then in zip(*both, strict=True))


class Agreement:
    """Checks a run's probes, which all use the same prompt and seed."""

    def __init__(self, temperature: float) -> None:
        self.temperature, self.tolerance = temperature, 0.0
        self._last: Probe | None = None
        self._first_identical: Probe | None = None  # the earliest probe with the server's latest answer
        self._stale_count = 0

    def mismatch(self, probe: Probe, *, own_fp32: bool, server_fp32: bool) -> str | None:
        """Describe any evidence that the server does not hold the weights that it was just sent."""
        self.tolerance = min(_TOLERANCE[own_fp32 and server_fp32] / min(self.temperature, 1), _OUTLIER / 2)
        self._last = probe
        if not self._first_identical or self._first_identical.turns != probe.turns:
            self._first_identical, self._stale_count = probe, 0
        self._stale_count += probe.change_since(self._first_identical) > _MIN_CHANGE
        # In bf16, a single rounding difference can change the policy's values that much, so it must happen twice.
        if self._stale_count >= (1 if own_fp32 else 2):
            return "holds stale weights: the policy has changed, but the server's log-probabilities are identical"
        return self.mismatch_on_repeat(probe.turns)

    def mismatch_on_repeat(self, turns: list[Turn]) -> str | None:
        """Check a repeat of the last probe against the stored values, since the policy may have trained meanwhile."""
        if not self._last or (distance := self._last.distance(turns)) <= self.tolerance:
            return None
        return (
            f"holds another model or stale weights: its log-probabilities are {distance:.3f} nats per token "
            f"from this run's, and rounding explains only {self.tolerance:.3f}"
        )
