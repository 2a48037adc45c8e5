"""Scoring a run's episodes with its rewards, with the work divided between the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TypeVar

from accelerate.utils import set_seed

from data.corpus.rendering import Rendering
from data.episodes import Episode, Prompt
from data.errors import UserError
from pipeline.process.abandoning import call_on_all_ranks
from pipeline.runs.migrate import rewards_on_plain_base
from pipeline.runs.run import Run
from pipeline.runs.summary import Metrics, TermCounts
from trainers.agents.driver import FUNCTION_REWARD
from trainers.distributed.ranks import interleave
from trainers.models.precision import compute_precision
from trainers.rewards.classifier import Classifier
from trainers.rewards.judge import Judge
from trainers.rewards.rewards import Rewards
from trainers.rewards.terms import Grade

T = TypeVar("T")


class Grader:
    """All ranks call its methods. Making it checks the rewards as far as is possible without weights."""

    def __init__(self, run: Run, rendering: Rendering) -> None:
        config, device = run.config, run.ranks.device
        dtype, trust = compute_precision(config, device), config.model.trust_remote_code
        self.run, plain_base = run, rewards_on_plain_base(run.summary)
        agent, self._logged = run.agent, dict[str, list[float]]()
        of_agent = (agent.reward_names, agent.environment_of if agent.environments else None) if agent else ()
        self.rewards = Rewards(
            config.reward, rendering, device, dtype, trust, config.cache_folder, plain_base, *of_agent
        )
        has_reward = self.rewards.terms or config.reward.path  # an earlier stage may have yet to train that model
        if config.agent.environment and config.learns_from_reward and not has_reward:
            raise UserError(
                f"mode={config.mode.name} needs a reward. Give the environment a method `get_reward`, or set reward=..."
            )
        judges = self.rewards.judges
        for name, judge in judges.items():  # a judge that has moved keeps its cached verdicts
            server, earlier = judge.server, (run.last_attempt.judges or {}).get(name, [])
            server.addresses = list(dict.fromkeys([*earlier, server.url]))
        run.summary.judges = {name: judge.server.addresses for name, judge in judges.items()} or None
        if run.last_attempt.status != "finished":
            for judge in judges.values():
                run.ranks.on_main(judge.check)

    def pin(self) -> None:
        """Load the reward models, and record them and the rubrics, which a restart must find unchanged.

        Functions are not pinned, since they may need a fix.
        """
        for name, term in self.rewards.terms.items():
            if isinstance(term, Classifier):
                files = term.files
                self.run.record_input(files.setting, term.fingerprint(), f"The model at {files.setting}={files.path}")
            elif isinstance(term, Judge):
                key = f"reward.terms.{name}.rubric"
                self.run.record_input(key, term.fingerprint(), f"The file at {term.server.setting}rubric")

    def score(
        self, episodes: Sequence[Episode], step: int, *, rows: Sequence[Prompt] = (), counted: bool = True
    ) -> Metrics:
        """`grade` the episodes, and return the means of what the reward functions have logged since the last call."""
        self.grade(episodes, step, rows=rows, counted=counted)
        logged, self._logged = self._logged, {}
        return {name: fmean(values) for name, values in logged.items() if values}

    def grade(
        self, episodes: Sequence[Episode], step: int, *, rows: Sequence[Prompt] = (), counted: bool = True
    ) -> None:
        """Fill in the episodes' rewards. An episode that has given up its environment keeps the reward that it has.

        A row's episodes go to the same rank. The rewards are shown `rows` in place of those with the same index.
        If `counted`, the summary counts the episodes that each term scored and skipped.
        """
        agent, given = self.run.agent, episodes
        if agent:
            episodes = [
                e for e in episodes if e.trace and not e.trace.failure and (e.trace.holder or not agent.environments)
            ]
        ranks, shown = self.run.ranks, {row.index: row for row in (*(episode.row for episode in episodes), *rows)}
        by_row = {index: at % ranks.size for at, index in enumerate(shown)}
        owners = [e.trace.holder[0] if e.trace and e.trace.holder else by_row[e.row.index] for e in episodes]
        mine = [
            replace(e, row=shown[e.row.index]) for e, owner in zip(episodes, owners, strict=True) if owner == ranks.rank
        ]
        # A reward that uses random numbers gets the same ones after a restart.
        set_seed(hash((self.run.config.seed, *(token for e in mine for token in e.completion_ids))) % 2**32)
        by_rank = self._from_every_rank(lambda: self.rewards(mine, step, ranks.main))
        in_order = [iter(grades) for grades, _ in by_rank]
        grades = [next(in_order[owner]) for owner in owners]
        for episode, grade in zip(episodes, grades, strict=True):
            episode.reward, episode.terms, episode.extra = grade.reward, grade.terms, grade.extra
        if agent:
            agent.release(given)
        if counted and grades:
            self._count(grades)
        for name, values in (item for _, metrics in by_rank for item in metrics.items()):
            self._logged.setdefault(name, []).extend(v for v in values if abs(v) < 1e300)  # their sum is finite

    def compare(
        self, judge: Judge, ours: Sequence[Episode], theirs: Sequence[Episode]
    ) -> list[tuple[float, float] | None]:
        """The judge's result for each of our completions against theirs, in both orders."""
        ranks, pairs = self.run.ranks, {}
        for at, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            if not a.trace or (a.turns and b.turns and a.prompt == b.prompt):  # an environment may set another task
                pairs[at] = b.prompt, a.text, b.text
        by_rank = self._from_every_rank(lambda: judge.compare(list(pairs.values())[ranks.rank :: ranks.size]))
        results = dict(zip(pairs, interleave(by_rank), strict=True))
        return list(map(results.get, range(len(ours))))

    def why_unscored(self) -> str:
        """The reasons for which the terms have skipped episodes so far, for a message."""
        counts = self.run.summary.rewards or {}
        return "; ".join(f"{name}: {reason}" for name, term in counts.items() for reason in term.skipped)

    def _from_every_rank(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. An error or a signal on one rank is raised on all, so that they can save."""
        run = self.run
        results = call_on_all_ranks(run.ranks, work, lambda stop: run.end("interrupted", str(stop)))
        for judge in self.rewards.judges.values():
            for complaints in run.ranks.gather(judge.server.warnings):
                for opening, rest in complaints.items():
                    run.warn_once(opening, rest)
        return results

    def _count(self, grades: Sequence[Grade]) -> None:
        """Add the grades to the summary. A warning stays there for as long as a term has scored nothing."""
        summary = self.run.summary
        summary.rewards = summary.rewards or {}
        for name in self.rewards.terms:
            counts = summary.rewards.setdefault(name, TermCounts())
            for grade in grades:
                if reason := grade.skipped.get(name):
                    counts.skipped[reason] = counts.skipped.get(reason, 0) + 1
                else:
                    counts.scored += 1
            opening = f"The reward {name} has applied to no sample"
            if counts.scored or (name == FUNCTION_REWARD and self.run.config.reward.terms):  # it may leave it to those
                summary.warnings = [text for text in summary.warnings or [] if not text.startswith(opening)] or None
            else:
                self.run.warn_once(opening, f" so far ({', '.join(counts.skipped)}). Check that it suits these rows.")
