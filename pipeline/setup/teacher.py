"""A run's teacher: what the student takes from its tokenizer, the checks that need no weights, and loading it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from data.errors import UserError
from data.tokens.endings import stop_token_ids
from data.tokens.installing import install_template, use_template
from data.tokens.teacher_context import ContextFormat
from data.tokens.tokenizer import Tokenizer
from pipeline.process.console import say
from pipeline.runs.run import Run
from pipeline.setup.models import Models, load_model
from trainers.models.roles import teacher_files
from trainers.models.vocabulary import Vocabulary, has_tokens_of
from trainers.sampling.server_teacher import other_tokenizer
from trainers.scoring.loaded import LoadedModel
from trainers.scoring.teacher import ModelTeacher, Reference, Teacher

T = TypeVar("T")


@dataclass
class _Kept:
    model: LoadedModel

    def use(self, work: Callable[[LoadedModel], T]) -> T:
        return work(self.model)


def follow_teacher(run: Run, vocabulary: Vocabulary) -> None:
    """Refuse a teacher with other tokens. The student learns to end as the teacher does, so it must stop there too."""
    config, tokenizer, stops = run.config, vocabulary.tokenizer, run.last_attempt.added_stops or []
    if config.data.template:  # a teacher may have its markers
        install_template(tokenizer, config.data.template)
    needs_template = not (tokenizer.chat_template or config.data.chat is False)
    if files := teacher_files(config):
        theirs = files.tokenizer()
        if theirs.chat_template and needs_template:
            use_template(tokenizer, _template_for(tokenizer, theirs))
            vocabulary.has_own_template = False
        if not has_tokens_of(tokenizer, theirs):
            raise other_tokenizer(f"teacher.path={files.path}")
        if not vocabulary.has_own_template:
            say("The student has no chat template, so it takes the teacher's.")
        stops = stop_token_ids(theirs, files.stop_ids())
    elif (server := run.teacher_server) and not run.last_attempt.is_finished:
        stops = server.connect(tokenizer)
        run.record_input("teacher.url", server.served.id, "The model at teacher.url")
        if server.has_template and needs_template:
            raise UserError(
                f"{server.served.id} reads its prompts through a chat template, and the student has none. Set "
                "data.template to the teacher's chat_template.jinja, or data.chat=false to distil on plain text."
            )
    added = [stop for stop in stops if stop is not None and stop not in (*vocabulary.stops, vocabulary.eos)]
    vocabulary.stops, run.summary.added_stops = (*vocabulary.stops, *added), added or None


def _template_for(student: Tokenizer, teacher: Tokenizer) -> str:
    """The teacher's template, with its own value for each special token that the student has another for."""
    source, own = teacher.get_chat_template(None, None), student.special_tokens_map
    differing = {name: token for name, token in teacher.special_tokens_map.items() if token != own.get(name)}
    return "".join(f"{{%- set {n} = {json.dumps(token)} -%}}" for n, token in differing.items() if n in source) + source


def load_teacher(run: Run, models: Models, context: ContextFormat | None) -> Teacher:
    config, vocabulary = run.config, models.policy.vocabulary
    _require_plain_head(models.policy)
    if server := run.teacher_server:
        server.context = context
        return server
    files = teacher_files(config)
    model: Reference = _Kept(load_model(run, vocabulary, files)[0]) if files else models.reference
    model.use(_require_plain_head)
    return ModelTeacher(model, config.sampling.temperature, len(vocabulary.tokenizer), context)


def release_teacher(teacher: Teacher | None) -> None:
    """Free the weights of a teacher that is a model of its own."""
    if isinstance(teacher, ModelTeacher) and isinstance(teacher.model, _Kept):
        teacher.model.use(LoadedModel.release)


def _require_plain_head(model: LoadedModel) -> None:
    if not model.scorer.logits:
        raise UserError(
            f"Distillation needs a head that is a plain linear layer, and that of {model.builder.files.path} is not. "
            "Leave the head out of model.lora.targets, or use task=generate and then mode=sft."
        )
