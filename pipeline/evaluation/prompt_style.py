"""How prompts are formatted in a chat or an evaluation: as the settings say, or else as in the model's training."""

from collections import Counter

from conf.schema import Config
from data.tokens.conversation import PromptStyle
from data.tokens.drafts import TEMPLATE, TEXT, TRANSCRIPT
from data.tokens.template import Template
from data.tokens.tokenizer import Tokenizer
from pipeline.process.console import say
from pipeline.runs import migrate
from pipeline.runs.ref import run_that_saved
from pipeline.runs.stored import HELD_OUT, StoredRun, read_lines

_DESCRIPTIONS = {
    TEMPLATE: "through the chat template",
    TRANSCRIPT: "as a Human/Assistant transcript",
    TEXT: "as plain text",
}


def choose_style(config: Config, tokenizer: Tokenizer) -> PromptStyle:
    """Choose the policy's prompt style and tell the user. The reference gets the same style, as in training."""
    data, run = config.data, run_that_saved(config.model.path)
    trained = _trained_form(run, tokenizer) if run else None
    if data.chat is False:
        form = TRANSCRIPT if trained == TRANSCRIPT else TEXT
    elif data.chat is True or data.template:
        form = TEMPLATE
    else:
        form = trained or (TEMPLATE if tokenizer.chat_template else TEXT)
    options = data.template_options
    message = f"The model gets each question {_DESCRIPTIONS[form]}{', as in its training' if form == trained else ''}."
    if form == TEMPLATE and options:
        message += f" The template's options are {', '.join(f'{name}={value}' for name, value in options.items())}."
    elif form != TEMPLATE and tokenizer.chat_template and data.chat == "auto":
        message += " For its chat template, set data.chat=true."
    say(message)
    return PromptStyle(form, options)


def _trained_form(run: StoredRun, tokenizer: Tokenizer) -> str:
    """The form of most of the run's prompts."""
    sources = list(run.summary.data.train.sources.values()) if run.summary.data else []
    if forms := sum((Counter(source.forms) for source in sources), Counter[str]()):
        return forms.most_common(1)[0][0]
    layouts, chat = {name for source in sources for name in source.layouts}, run.config.data.chat
    prompts = [case["prompt"] for case in (*(run.summary.replies or []), *read_lines(run.folder / HELD_OUT))]
    header = None
    if chat is not False and tokenizer.chat_template:
        header = Template(tokenizer).probe([], None, run.config.data.template_options, generation=True)[-8:].strip()
    return migrate.prompt_form(layouts, prompts, chat, header)
