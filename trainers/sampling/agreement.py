"""Whether a server holds the model that we do, by their log-probabilities of a few tokens that it has drawn."""

from dataclasses import dataclass
from statistics import fmean

from data.episodes import Turn
from data.examples import Example, Response
from trainers.scoring.loaded import LoadedModel
from trainers.scoring.tokens import completion_log_probs

# In nats for a token, at a temperature of 1 or more.
_TOLERANCE = {True: 0.005, False: 0.1}  # by whether both sides compute in fp32
_OUTLIER = 0.5  # no token counts for more, as rounding may send one to other experts
_MOVED = 1e-3  # a change of the weights that does this much cannot leave all of the server's bits as they were


@dataclass
class Probe:
    """The server's replies to the probe's prompt, and our own log-probabilities of their tokens."""

    drawn: list[Turn]
    own: list[list[float]]

    @classmethod
    def of(cls, drawn: list[Turn], policy: LoadedModel, temperature: float) -> "Probe":
        """Score the server's turns with the policy. All ranks must call this."""
        example = Example(drawn[0].input.ids, [Response(turn.ids) for turn in drawn])
        scores = completion_log_probs(policy.executor, [example], temperature)
        return cls(drawn, [part.tolist() for part in scores.split([len(turn.ids) for turn in drawn])])

    def distance(self, drawn: list[Turn]) -> float:
        """How far the server's log-probabilities are from ours, over the tokens that begin both draws alike."""
        gaps = []
        for known, own, sample in zip(self.drawn, self.own, drawn, strict=True):
            for expected, token, ours, theirs in zip(known.ids, sample.ids, own, sample.logprobs, strict=True):
                if token != expected:
                    break
                gaps.append(min(_OUTLIER, abs(ours - theirs)))
        return fmean(gaps or [_OUTLIER])

    def moved_since(self, earlier: "Probe") -> float:
        """How far our own log-probabilities of the same tokens have changed."""
        replies = zip(self.own, earlier.own, strict=True)
        return fmean(abs(now - then) for both in replies for now, then in zip(*both, strict=True))


class Agreement:
    """Judges the probes of a run, which all have one prompt and one seed."""

    def __init__(self, temperature: float) -> None:
        self.temperature, self.tolerance = temperature, 0.0
        self._last: Probe | None = None
        self._first_alike: Probe | None = None  # the earliest of those to which the server gave the last answer
        self._stood_still = 0

    def fault(self, probe: Probe, *, own_fp32: bool, server_fp32: bool) -> str | None:
        """What shows that the server does not hold the weights that it was just given, if anything does."""
        self.tolerance = min(_TOLERANCE[own_fp32 and server_fp32] / min(self.temperature, 1), _OUTLIER / 2)
        self._last = probe
        if not self._first_alike or self._first_alike.drawn != probe.drawn:
            self._first_alike, self._stood_still = probe, 0
        self._stood_still += probe.moved_since(self._first_alike) > _MOVED
        # In bf16, one rounding that falls the other way can move ours that far, so it must be seen twice.
        if self._stood_still >= (1 if own_fp32 else 2):
            return "holds stale weights: the policy has changed, and its log-probabilities have not by one bit"
        return self.fault_of_repeat(probe.drawn)

    def fault_of_repeat(self, drawn: list[Turn]) -> str | None:
        """The same for the last probe drawn again, when our own weights may have changed since."""
        if not self._last or (distance := self._last.distance(drawn)) <= self.tolerance:
            return None
        return (
            f"holds another model or stale weights: its log-probabilities are {distance:.3f} nats from this run's for "
            f"a token, where rounding explains {self.tolerance:.3f}"
        )
