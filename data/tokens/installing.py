"""Gives a tokenizer a chat template, or extends the one that it has."""

from typing import Any

from data.errors import UserError, first_line
from data.storage import user_path
from data.tokens.endings import Endings
from data.tokens.extensions import Extension, without_extension
from data.tokens.template import Template
from data.tokens.tokenizer import Tokenizer, adds_bos

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def install_template(tokenizer: Tokenizer, name: str) -> None:
    """Give the tokenizer ChatML or a file's template, add the template's special tokens, and make its stop token EOS.

    A tokenizer that already has this template keeps its extension, and gains only the file's extension.
    """
    if name == "chatml":
        source = ("{{ bos_token }}" if adds_bos(tokenizer) else "") + CHATML
    else:
        try:
            source = user_path(name).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(
                f"data.template={name} cannot be read: {first_line(error)}. Give chatml or a UTF-8 Jinja file."
            ) from error
    use_template(tokenizer, source)


def use_template(tokenizer: Tokenizer, source: str) -> None:
    """Like `install_template`, from the template's text."""
    if without_extension(source) != without_extension(str(tokenizer.chat_template)):
        tokenizer.chat_template = source
    elif extension := Extension.of(source):
        extend_template(tokenizer, extension)
        return
    known, markers = tokenizer.get_added_vocab(), Template(tokenizer).markers
    tokenizer.add_tokens([token for token in markers if token not in known], special_tokens=True)
    tokenizer.eos_token = Endings(Template(tokenizer)).answer.stop


def extend_template(tokenizer: Tokenizer, extension: Extension) -> None:
    """Add an extension to the tokenizer's template, or to each of its named ones."""
    source: Any = tokenizer.chat_template
    if source and extension:
        extended = (Extension.of(source) | extension).applied_to
        source = {name: extended(one) for name, one in source.items()} if isinstance(source, dict) else extended(source)
        tokenizer.chat_template = source


def allow_tools(tokenizer: Tokenizer) -> None:
    """Extend the tokenizer's template if it cannot render tools."""
    extend_template(tokenizer, Template(tokenizer, extension=Extension()).for_tools)
