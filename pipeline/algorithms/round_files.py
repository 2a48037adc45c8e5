"""What a round needs besides weights: its prompts, and the samples and reference scores in its folder."""

import shutil
from pathlib import Path
from typing import Any

from data.batching.loader import GlobalLoader
from pipeline.algorithms.tagging import Tagger
from pipeline.rollouts.episodes import Prompt, Rollout
from pipeline.rollouts.files import read_samples
from pipeline.runs.run import Run
from pipeline.runs.state import RoundState, parse_state
from pipeline.setup.data import RunData
from trainers.scoring.reference import is_whole
from trainers.training.checkpoints import Checkpoint


def samples_file(number: int) -> str:
    return f"rounds/{number}/samples.jsonl"


class RoundFiles:
    def __init__(self, run: Run, data: RunData) -> None:
        self.run, self.data = run, data
        self.tagger = Tagger(run.config, data.rendering) if run.config.mode.processor == "csft" else None

    def draw_prompts(self, state: RoundState) -> tuple[GlobalLoader, list[Prompt]]:
        """The prompts of the round after `state`, and the loader as it stands after drawing them."""
        config, train = self.run.config, self.data.train
        excluded = set(state.prompts.get("excluded_indices", ()))
        left = sum(index not in excluded for index in train.column("index"))
        size = max(1, min(config.mode.prompts, left))
        loader = GlobalLoader(train.table, size, config.seed, shuffle=config.data.shuffle)
        if state.prompts:
            loader.load_state_dict(state.prompts)
            if size < config.mode.prompts:  # one batch is all that is left
                loader.reshuffle()
        rows: dict[int, dict[str, Any]] = {}
        while left and not rows:  # a weighted mix repeats rows, and a repeat may be mastered by now
            batch = next(loader)
            rows = {row["index"]: row for row in batch["examples"] if row["index"] not in excluded}
        return loader, [Prompt.from_row(row) for row in rows.values()]

    def as_asked(self, prompts: list[Prompt], state: RoundState) -> list[Prompt]:
        """The prompts, tagged with the reward that conditional SFT asks for, once a round has set one."""
        if self.tagger is None or state.tag is None:
            return prompts
        return [self.tagger.tag(prompt, state.tag) for prompt in prompts]

    def samples(self, number: int, asked: list[Prompt]) -> list[Rollout]:
        """A round's stored samples, or none if they must be drawn."""
        count, tokenizer = self.run.config.mode.samples, self.data.vocabulary.tokenizer
        return read_samples(self.run, samples_file(number), asked, count, tokenizer)

    def scores_folder(self, number: int) -> Path:
        return self.run.folder / "rounds" / str(number) / "reference"

    def lacks(self, checkpoint: Checkpoint) -> str | None:
        """What a checkpoint inside a round has lost that only the weights of the round's start can give again."""
        saved = parse_state(checkpoint.state)
        assert saved.progress
        if saved.round:
            return None
        state, number = saved.progress, saved.progress.rounds + 1
        rollouts = self.samples(number, self.as_asked(self.draw_prompts(state)[1], state))
        if all(rollout.reward is None for rollout in rollouts):  # a round that trained had a reward for some
            return f"its {samples_file(number)} is not whole"
        scored_by_lost_weights = self.run.config.mode.reference == "previous" and number > 1
        if scored_by_lost_weights and not self.run.ranks.on_main(lambda: is_whole(self.scores_folder(number))):
            return f"its scores in rounds/{number}/reference are not whole"
        return None

    def discard_after(self, number: int) -> None:
        """Remove the folders of later rounds, which came from weights that the run has gone back on."""

        def discard() -> None:
            for folder in self.run.folder.glob("rounds/*"):
                if folder.name.isdecimal() and int(folder.name) > number:
                    shutil.rmtree(folder)

        self.run.ranks.on_main(discard)
