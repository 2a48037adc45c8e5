"""`task=chat`: talking to a model, and to its reference beside it.

The replies go to stdout, and every other message goes to stderr.
"""

import io
import logging
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from datetime import date
from functools import partial

from conf.schema import FALLBACK_TEMPLATE, Agent, Config, Lora, Mode, Model, Sampling
from data.errors import Drop, UserError, excerpt, first_line
from data.image_store import images_of
from data.images import mark_of
from data.reading.images import ImageSources
from data.storage import user_path
from data.tokens.conversation import Conversation
from data.tokens.dialogue import DialogueFormat
from data.tokens.drafts import TEMPLATE, TEXT
from data.tokens.images import image_format
from data.tokens.installing import install_template
from pipeline.config.overrides import as_override
from pipeline.config.rules import max_new_tokens
from pipeline.evaluation.prompt_style import choose_style
from pipeline.process.console import activity, messages_to_stderr, say
from pipeline.runs.ref import run_that_saved
from pipeline.runs.stored import StoredRun, is_run, stage_folders
from pipeline.setup.named_runs import resolve_run_paths
from pipeline.tasks.chat_models import AgentChatModel, ChatModel, until_ctrl_c
from trainers.agents.driver import Driver
from trainers.distributed.ranks import Ranks
from trainers.models.context import run_context
from trainers.models.files import ModelFiles, require_language_model
from trainers.models.roles import policy_files, reference_files
from trainers.models.vocabulary import load_vocabulary
from trainers.sampling.generation import model_sampling_defaults
from trainers.sampling.prompt_cache import PromptCache
from trainers.scoring.loaded import LoadedModel

log = logging.getLogger("preftune")

_SCORING_LENGTH = 1024
_UNLIMITED_CONTEXT = 2**20  # for a model that names no limit
_COMMAND = re.compile(r"/([a-z]+)(?:\s+(.*))?", re.DOTALL)
_HELP = (
    "/system TEXT sets a system prompt, /reset starts over, and /exit or Ctrl-D quits. Ctrl-C stops a reply.\n"
    "/image FILE adds a picture to your next message. "
    "End a line with \\ to continue it, and write // for a / at the start."
)


@messages_to_stderr()
def chat(config: Config, ranks: Ranks) -> None:
    if ranks.size > 1:
        raise UserError("task=chat runs in one process. Start it without accelerate launch or torchrun.")
    try:
        with ExitStack() as stack, images_of(config.cache_folder):
            with activity("Loading the model"):
                config = _settings(config)
                driver = stack.enter_context(closing(Driver(config.agent))) if config.agent else None
                chat_models = _load(config, ranks, driver)
            _chat_loop(chat_models, config.seed, interactive=sys.stdin.isatty())
    except BrokenPipeError:  # the reader has closed the pipe, and the flush at exit must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _settings(config: Config) -> Config:
    """The config of a chat, with its own defaults for the keys that the command does not set."""
    model = replace(config.model, path=_model_path(config), lora=Lora())
    if model.path != config.model.path:
        model.revision = None
    # Nothing is trained or scored, so the model needs no adapters of its own and no packing.
    config = replace(config, mode=Mode(), model=model, train=replace(config.train, layout="padded"))
    config = resolve_run_paths(config)
    for files in _files(config).values():
        require_language_model(files)
    if "data.max_length" in config.auto:
        config.data.max_length = run_context(config) or _UNLIMITED_CONTEXT
    return config


def _model_path(config: Config) -> str:
    """`run_dir` names the model, unless `model.path` names a model other than the one that this run started from."""
    path = config.model.path
    if not config.run_dir:
        return path
    folder = user_path(config.run_dir)
    if path == Model.path and config.overridden.isdisjoint(("model", "model.path")):
        if not is_run(folder):
            raise UserError(f"run_dir={config.run_dir} holds no run. Name a run's folder, or set model.path.")
        return config.run_dir
    if is_run(folder) and StoredRun.read([*stage_folders(folder), folder][0]).config.model.path == path:
        return config.run_dir
    log.warning(f"run_dir is not used, as model.path={path} names the model and a chat writes nothing.")
    return path


def _files(config: Config) -> dict[str, ModelFiles]:
    """The models that reply, by their labels. A single model has an empty label."""
    if config.model.reference is None:
        return {"": policy_files(config)}
    return {"policy": policy_files(config), "reference": reference_files(config)}


def _load(config: Config, ranks: Ranks, driver: Driver | None) -> list[ChatModel]:
    vocabulary, data = load_vocabulary(config), config.data
    tokenizer = vocabulary.tokenizer
    if driver:
        data = replace(
            data, chat=True, template=data.template or (None if tokenizer.chat_template else FALLBACK_TEMPLATE)
        )
        config = replace(config, data=data)
    elif (run := run_that_saved(config.model.path)) and run.config.agent:
        _suggest_agent(run.config.agent)
    style = choose_style(config, tokenizer)
    if style.form == TEXT:
        say("Plain text has no turns, so each question stands alone.")
    if style.form == TEMPLATE and not (data.template or tokenizer.chat_template):
        raise UserError(f"{config.model.path} has no chat template. Leave out data.chat, or set data.template.")
    if data.template:
        install_template(tokenizer, data.template)
    # The reference uses the policy's sampling settings, so that their replies differ only where the models differ.
    sampling, penalty = model_sampling_defaults(policy_files(config), config.sampling, config.auto)
    if "sampling.max_new_tokens" in config.auto:
        # A reply may take all that its prompt leaves of the context, and not only half.
        unlimited = replace(style.applied_to(data), max_length=_UNLIMITED_CONTEXT)
        template = tokenizer.chat_template if style.form == TEMPLATE else None
        sampling.max_new_tokens = int(max_new_tokens(unlimited, template).value)
    _show_sampling(sampling, penalty)
    reserve = min(sampling.max_new_tokens, data.max_length // 2)
    sides = {label: Conversation(tokenizer, data, style, reserve, vocabulary.stops) for label in _files(config)}
    # Loading plans for scoring at this length, which a chat never does.
    loading = replace(config, data=replace(data, max_length=min(data.max_length, _SCORING_LENGTH)))
    make: Callable[..., ChatModel] = ChatModel
    if driver:
        form = DialogueFormat(tokenizer, style.applied_to(data), vocabulary.stops, date.today())
        make = partial(AgentChatModel, driver=driver, form=form, config=replace(config, sampling=sampling))
    models = {label: LoadedModel(loading, files, vocabulary, ranks) for label, files in _files(config).items()}
    return [
        make(label, model, sides[label], sampling, penalty, PromptCache.of(model.scorer))
        for label, model in models.items()
    ]


def _suggest_agent(trained: Agent) -> None:
    """A tool may act on the world, so a chat takes none from a run."""
    keys = {name: value for name in ("tools", "environment", "mcp", "function") if (value := getattr(trained, name))}
    overrides = (as_override(f"agent.{name}", value).lstrip("+") for name, value in keys.items())
    given = shlex.join(re.sub(r"'([\w./-]+[.:]\w+)'", r"\1", text) for text in overrides)  # names need no quotes
    say(f"The model was trained as an agent. To let it use its tools here, add: {given}")


def _show_sampling(sampling: Sampling, penalty: float) -> None:
    filters = [name for name in ("top_k", "top_p", "min_p") if getattr(sampling, name) != getattr(Sampling, name)]
    names = ["temperature", *(filters if sampling.temperature else ())]
    shown = " ".join(f"sampling.{name}={getattr(sampling, name):g}" for name in names)
    say(f"Sampling with {shown}{f' and a repetition penalty of {penalty:g}' if penalty != 1 else ''}.", "dim")


def _chat_loop(chat_models: list[ChatModel], seed: int, *, interactive: bool) -> None:
    if interactive:
        say(_HELP, "dim")
    number, marks = 0, ""
    for line in _lines(interactive):
        try:
            if command := _COMMAND.fullmatch(line.strip()):
                if command[1] in ("exit", "quit"):
                    return
                if command[1] == "image" and command[2]:
                    marks += _attached(command[2], chat_models[0].conversation)
                else:
                    _run_command(command[1], command[2] or "", [model.conversation for model in chat_models])
                    marks = "" if command[1] == "reset" else marks
                continue
            question, marks = marks + (line[1:] if line.startswith("//") else line), ""
            prompts = [model.ask(question) for model in chat_models]
        except Drop as reason:
            log.warning(f"{excerpt(line)} is left out: {_explain(reason)}")
            continue
        for model, prompt in zip(chat_models, prompts, strict=True):
            # Both models use the same seed, so that their replies differ only where the models differ.
            model.reply(prompt, [seed, number], interactive=interactive)
        number += 1


def _attached(source: str, conversation: Conversation) -> str:
    """The mark of a picture that the user names. A terminal quotes the path of a file that is dropped on it."""
    if not (images := image_format(conversation.tokenizer)):
        raise Drop("the model takes only text")
    digest = ImageSources(fetches=True).digest(source.strip("'\""), "")
    say(f"[The picture takes {len(images.expansion(digest).ids):,} tokens of your next message.]", "dim")
    return mark_of(digest)


def _run_command(name: str, text: str, conversations: list[Conversation]) -> None:
    if name == "system":
        for conversation in conversations:
            conversation.set_system(text)
        say(f"[The system prompt is {'set' if text else 'removed'}.]", "dim")
    elif name == "reset" and not text:
        for conversation in conversations:
            conversation.turns = []
        say("[A new conversation.]", "dim")
    elif name == "help":
        say(_HELP, "dim")
    else:
        raise Drop(f"it is not a command.\n{_HELP.removesuffix('.')}")


def _explain(reason: Drop) -> str:
    cause = f" ({first_line(reason.__cause__)})" if reason.__cause__ else ""
    remedy = " If that is intended, set data.control_tokens=keep." if "control token" in str(reason) else ""
    return f"{reason}{cause}.{remedy}"


def _lines(interactive: bool) -> Iterator[str]:
    """The user's messages, until the input ends or Ctrl-C is pressed. A trailing backslash continues a line."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # an undecodable line is skipped, and the chat continues
    prompts = interactive and sys.stdout.isatty()
    if prompts:
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing and a history)
    pending = ""
    while True:
        line = None
        with suppress(EOFError), until_ctrl_c(interactive):
            line = input(("... " if pending else "\n> ") if prompts else "").removeprefix("\ufeff").removesuffix("\r")
        if line is None:
            break
        if line.endswith("\\"):
            pending += line[:-1] + "\n"
            continue
        message, pending = pending + line, ""
        if message.strip():
            yield message
    if interactive:
        say("")
    elif pending.strip():
        yield pending
