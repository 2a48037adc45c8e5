"""lm-eval's tasks, and a run's model as lm-eval calls it. Importing this needs the `benchmarks` extra."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stderr
from functools import partial
from itertools import groupby, islice
from typing import Any

import lm_eval
import torch
from accelerate.utils import set_seed
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import has_bos_prefix, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import Tensor

from conf.schema import Sampling
from data.batching.batches import Batch
from data.episodes import ModelInput
from data.errors import UserError, first_line
from data.examples import Example, Response
from data.storage import user_path
from pipeline.config.keys import nearest
from pipeline.process.console import progress
from pipeline.runs.summary import Benchmark
from trainers.models.context import usable_context
from trainers.runtime.memory import is_out_of_memory
from trainers.sampling.sampler import BuiltinSampler, SampleRequest
from trainers.scoring.loaded import LoadedModel
from trainers.scoring.scorer import Scorer
from trainers.scoring.tokens import next_token_log_probs, read_tokens

_FALLBACK_CONTEXT, _FEW_SHOT_SEED = 2048, 1234  # lm-eval's own defaults
_BOOTSTRAP_DRAWS = 1000  # for the standard error of a metric that is not a mean
_AT_ONCE = 64  # contexts for each rank, between two updates of the progress bar


class Tasks:
    """Making it loads the tasks' data, and refuses a task that cannot be run."""

    def __init__(self, names: Sequence[str]) -> None:
        files = {name: user_path(name) for name in names if name.lower().endswith((".yaml", ".yml"))}
        for name in (name for name, path in files.items() if not path.is_file()):
            raise UserError(f"benchmarks names {name}, which is not a file. Check the path.")
        with _quietly("The benchmarks could not be loaded"):
            manager = TaskManager(include_defaults=len(files) < len(names))  # that reads thousands of files
            for name in (name for name in names if name not in files and name not in manager.all_tasks):
                hint = nearest(name, manager.all_tasks)
                raise UserError(f"lm-eval has no task {name}. {hint}`lm-eval ls tasks` lists them.")
            self._loaded = manager.load([str(files.get(name, name)) for name in names])
        for name, task in self._loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
                raise UserError(
                    f"The benchmark {name} runs the model's code or shows it images, which preftune does not. "
                    "Leave it out, and run lm-eval itself on the saved model."
                )
            if task.get_config("num_fewshot") is None:
                task.set_config("num_fewshot", 0)

    @property
    def names(self) -> list[str]:
        return [*self._loaded["groups"], *self._loaded["tasks"]]

    def evaluate(self, model: LoadedModel, limit: int | None) -> dict[str, Benchmark]:
        """Each result, as TASK/METRIC. A metric of filtered completions ends in its filter's name."""
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(_FEW_SHOT_SEED)
        with _quietly("A benchmark failed"):
            found = lm_eval.evaluate(_Model(model), self._loaded, limit, bootstrap_iters=_BOOTSTRAP_DRAWS)
        results = {}
        for task, values in found["results"].items():
            for key, value in values.items():
                metric, _, kept_by = key.partition(",")
                if kept_by and not metric.endswith("_stderr") and isinstance(value, int | float):
                    error = values.get(f"{metric}_stderr,{kept_by}")
                    name = f"{task}/{metric}" + (f"_{kept_by}" if kept_by != "none" else "")
                    direction = found["higher_is_better"].get(task, {}).get(metric)
                    results[name] = Benchmark(
                        float(value), float(error) if isinstance(error, float) else None, direction
                    )
        return results


@contextmanager
def _quietly(failure: str) -> Iterator[None]:
    """Hide lm-eval's progress bars, and give its errors as the user's. Tasks may draw from the global generators."""
    os.environ.setdefault("DISABLE_MULTIPROC", "1")  # its bootstrap would fork the process, with the model in it
    set_seed(0)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    except Exception as error:
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(f"{failure}: {cause}. Check the task, or leave it out of benchmarks.") from error


class _Model(TemplateLM):
    """Every rank gets every request, and computes its share. The choices of a question share their context."""

    def __init__(self, model: LoadedModel) -> None:
        super().__init__()
        self.model, self.tokenizer = model, model.vocabulary.tokenizer
        self.context = usable_context(model.scorer.model.config) or _FALLBACK_CONTEXT

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not has_bos_prefix(string, self.tokenizer.decode([self.prefix_token_id]))
        return self.tokenizer(string, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy decoding would give it."""
        if any(len(continuation) > self.context for _, _, continuation in requests):
            raise UserError(f"A benchmark has an answer of over {self.context:,} tokens. Leave that task out.")
        pairs = [
            (before[-(self.context + 1 - len(own)) :] or [self.prefix_token_id], own) for _, before, own in requests
        ]
        examples = (
            Example(before, [Response(own) for _, own in alike])
            for before, alike in groupby((pair for pair in pairs if pair[1]), lambda pair: pair[0])
        )
        executor, results = self.model.executor, list[tuple[float, bool]]()
        with progress("Benchmarks", len(pairs)) as bar:
            while part := list(islice(examples, _AT_ONCE * executor.ranks.size)):
                sizes = [len(response.ids) for example in part for response in example.responses]
                scores = read_tokens(executor, part, 2, lambda _: _likelihoods).split(sizes, 1)
                results += [(own[0].sum().item(), bool(own[1].all())) for own in scores]
                bar(len(sizes))
        found = iter(results)
        return [next(found) if own else (0.0, True) for _, own in pairs]

    def loglikelihood_rolling(self, requests: list[Any], **_: Any) -> list[float]:
        cut = partial(
            get_rolling_token_windows, prefix_token=self.prefix_token_id, max_seq_len=self.context, context_len=1
        )
        windows = [list(map(make_disjoint_window, cut(self.tok_encode(request.args[0])))) for request in requests]
        scores = iter(self._loglikelihood_tokens([(None, *window) for own in windows for window in own]))
        return [sum(score for score, _ in islice(scores, len(own))) for own in windows]

    def generate_until(self, requests: list[Any], **_: Any) -> list[str]:
        texts: list[str] = []
        with progress("Benchmarks", len(requests)) as bar:
            for given, alike in groupby(enumerate(requests), lambda item: item[1].args[1]):
                options = normalize_gen_kwargs(given)
                limit = min(options["max_gen_toks"], self.context // 2)
                cuts = {name: options[name] for name in ("top_p", "top_k", "min_p") if options.get(name)}
                settings = Sampling(limit, options.get("temperature", 1.0) if options["do_sample"] else 0, **cuts)
                prompts = [(at, self.tok_encode(own.args[0]) or [self.prefix_token_id]) for at, own in alike]
                with closing(BuiltinSampler(settings, self.model.ranks)) as sampler:
                    sampler.sync(self.model)
                    asked = [SampleRequest(ModelInput(ids[limit - self.context :]), 1, [at]) for at, ids in prompts]
                    for (turn,) in sampler.submit(asked, bar)():
                        text = self.tokenizer.decode(turn.without_stop, skip_special_tokens=True)
                        texts.append(postprocess_generated_text(text, options["until"], None))
        return texts


def _likelihoods(scorer: Scorer, batch: Batch) -> Tensor:
    """[2, scored] each token's log-probability, and 1 where it is the likeliest."""
    parts = ((part, batch.targets[rows, None]) for rows, part in next_token_log_probs(scorer, batch))
    return torch.cat(
        [torch.cat([part.gather(1, own), part.argmax(1, keepdim=True) == own], 1) for part, own in parts]
    ).T
