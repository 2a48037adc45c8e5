"""`task=generate`: a model's completions of every row, written as data to train on."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from data.corpus.prepare import ExampleSpec
from data.episodes import Episode, Prompt, in_groups
from data.image_store import exported
from data.images import MARK, SLOT, digests_in
from data.layouts.carried import carried
from data.layouts.detection import OPTIONS
from data.layouts.images import text_part
from data.layouts.tools import uses_tools
from data.layouts.turns import ASSISTANT, transcript, turn
from data.records import Content, jsonable
from data.tokens.completion_text import markers_of
from data.tokens.drafts import TEMPLATE
from data.tokens.tokenizer import Tokenizer
from pipeline.evaluation.prompt_style import choose_style
from pipeline.rollouts.grader import Grader
from pipeline.rollouts.rollouts import TRAINING, Rollouts, prepare_rollouts
from pipeline.rollouts.rows import row_completion, row_prompt
from pipeline.runs.ref import run_that_saved
from pipeline.runs.row_file import RowFile
from pipeline.runs.run import Run
from pipeline.setup.auto_settings import hold_nothing_out
from pipeline.setup.data import prompt_spec
from pipeline.setup.models import load_model
from pipeline.setup.run_data import RunData
from trainers.models.files import require_language_model
from trainers.models.roles import policy_files

Line = dict[str, Any]
# Completions between two writes. A batch must be large to keep a GPU busy, and a kill loses one batch.
_ON_CPU, _ON_GPU, _ON_SERVER = 64, 1024, 2048
_OWN_COLUMNS = ("reward", "finished", "chosen_reward", "rejected_reward")


def prepare_generation(run: Run) -> tuple[RunData, Rollouts, Grader]:
    """All that needs no weights."""
    require_language_model(policy_files(run.config))
    hold_nothing_out(run.config)
    return prepare_rollouts(run, _spec(run))


def generate(run: Run) -> None:
    config, (data, rollouts, grader) = run.config, prepare_generation(run)
    grader.pin()
    model, _ = load_model(run, data.vocabulary, policy_files(config))
    count, rows, output = config.generate.samples, data.train.table, RowFile(run)
    at_once = (
        _ON_SERVER if rollouts.server else run.ranks.size * (_ON_CPU if run.ranks.device.type == "cpu" else _ON_GPU)
    )
    size = max(1, at_once // count)
    with output.writing(len(rows)) as bar, rollouts.holding(model):
        for first in range(output.written.rows, len(rows), size):
            prompts = list(map(Prompt.from_row, rows.with_format("arrow")[first : first + size].to_pylist()))
            episodes = rollouts.sample(model, prompts, count, [TRAINING], partial(grader.grade, step=0), first=first)
            grader.score(episodes, 0)
            groups = in_groups(episodes, count)
            lines = [line for group in groups for line in _lines(run, group, data.vocabulary.tokenizer)]
            output.append([_with_image_files(line, run) for line in lines], groups)
            bar(len(prompts))
    _warn_of_losses(run, output, sum(data.train.column("truncated")))


def _spec(run: Run) -> ExampleSpec:
    """A run's model that was trained without its template gets its prompts so."""
    config, spec = run.config, prompt_spec(run.config)
    if config.agent or not run_that_saved(config.model.path):
        return spec
    style = choose_style(config, policy_files(config).tokenizer())
    return spec if style.form == TEMPLATE else replace(spec, style=style)


def _lines(run: Run, group: Sequence[Episode], tokenizer: Tokenizer) -> list[Line]:
    """Among equal rewards, a finished completion is the better one."""
    keep, completion = run.config.generate.keep, partial(_completion, tokenizer=tokenizer)
    group = [episode for episode in group if episode.turns and not (episode.trace and episode.trace.failure)]
    ranked = sorted((e for e in group if e.reward is not None), key=lambda e: (e.score, e.finished), reverse=True)
    if keep == "pairs":
        ranked = [e for e in ranked if e.text.strip()]  # a pair with an empty side cannot be trained on
        worse = [e for e in ranked if e.score < ranked[0].score and row_prompt(e) == row_prompt(ranked[0])]
        if not (worse := [e for e in worse if completion(e) != completion(ranked[0])]):
            return []
        sides = {"chosen": ranked[0], "rejected": worse[-1]}
        own: Line = {side: completion(episode) for side, episode in sides.items()}
        own |= {f"{side}_reward": episode.reward for side, episode in sides.items()}
        return [_line(ranked[0], own | {"finished": ranked[0].finished}, tokenizer)]

    def single(episode: Episode) -> Line:
        reward = {"reward": episode.reward} if run.config.has_reward else {}
        return _line(episode, {"completion": completion(episode), **reward, "finished": episode.finished}, tokenizer)

    return list(map(single, ranked[:1] if keep == "best" else group))


def _line(episode: Episode, own: Line, tokenizer: Tokenizer) -> Line:
    record = episode.row.record
    context = {"tools": episode.trace.tools if episode.trace else record.tools, OPTIONS: record.options}
    prompt = transcript(record.turns) + ASSISTANT if _is_transcript(episode, tokenizer) else row_prompt(episode)
    line = {"prompt": prompt} | own | {name: value for name, value in context.items() if value}
    return jsonable(line | carried(episode.row.columns, _OWN_COLUMNS))


def _with_image_files(line: Line, run: Run) -> Line:
    """The line with the paths of its images' copies in the run folder, in place of their marks."""

    def path_of(digest: str) -> str:
        return exported(digest, run.folder) if run.ranks.main else ""

    def cell(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(cell, value))
        return path_of(mark[1]) if isinstance(value, str) and (mark := MARK.fullmatch(value)) else value

    def parts(content: Content) -> Any:
        if isinstance(content, str):
            texts = enumerate(MARK.split(content))
            return [{"type": "image", "image": path_of(t)} if at % 2 else text_part(t) for at, t in texts if t]
        return [m | {"content": parts(m["content"])} if digests_in([m]) else m for m in content]

    own: Line = {name: line[name] for name in ("prompt", "completion", "chosen", "rejected") if name in line}
    if not any(map(digests_in, own.values())):
        return line
    if isinstance(prompt := own["prompt"], str):
        own |= {"prompt": MARK.sub(SLOT, prompt), "images": list(map(path_of, digests_in(prompt)))}
    else:
        own = {name: parts(content) for name, content in own.items()}
    return {name: cell(value) for name, value in line.items()} | own


def _is_transcript(episode: Episode, tokenizer: Tokenizer) -> bool:
    """Whether a model without a template read these turns as text. As messages, they would train through ChatML."""
    record = episode.row.record
    return not (tokenizer.chat_template or isinstance(record.prompt, str) or uses_tools(record))


def _completion(episode: Episode, tokenizer: Tokenizer) -> Content:
    if not isinstance(text := row_completion(episode, markers_of(tokenizer)), str):
        return text
    if _is_transcript(episode, tokenizer):
        return " " + text.removeprefix(" ")
    return text if isinstance(episode.prompt, str) else [turn("assistant", text)]


def _warn_of_losses(run: Run, output: RowFile, truncated_prompts: int) -> None:
    config, written = run.config, output.written
    if truncated_prompts:
        run.warn(
            f"The model read {truncated_prompts:,} prompts truncated to fit data.max_length. Raise it to keep them."
        )
    if unfinished := round(written.totals["episodes"] - written.totals["finished"]):
        run.warn(
            f"{unfinished:,} of {written.totals['episodes']:,.0f} completions did not end by themselves, and training "
            f"on one teaches the model to stop there. Raise sampling.max_new_tokens={config.sampling.max_new_tokens}, "
            "or leave out the lines whose `finished` is false."
        )
    if config.generate.keep != "all" and written.lines < written.rows:
        why = "no two samples with different rewards" if config.generate.keep == "pairs" else "no sample with a reward"
        run.warn(f"{written.rows - written.lines:,} of {written.rows:,} rows have {why}, and so give no line.")
