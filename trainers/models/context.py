"""The longest sequence that a run's models take."""

from transformers import PreTrainedConfig

from conf.schema import Config
from data.errors import UserError
from trainers.models.files import ModelFiles
from trainers.models.roles import policy_files, reference_files, teacher_files


def context_length(config: PreTrainedConfig) -> int | None:
    text = config.get_text_config()
    return getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)


def usable_context(config: PreTrainedConfig) -> int | None:
    """The maximum sequence length, if there is one. For LongRoPE, it is the length up to which RoPE is not scaled."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    unscaled = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    context = unscaled or context_length(config)
    return context if context and context > 0 else None


def check_context(files: ModelFiles, config: PreTrainedConfig, max_length: int) -> None:
    context, why = usable_context(config), "its context"
    if context != context_length(config):
        why = "beyond which its positions depend on the longest sequence in the batch"
    if context and context < max_length:
        raise UserError(
            f"data.max_length={max_length} is over the {context} tokens that {files.path} allows ({why}). "
            f"Set data.max_length={context} or less."
        )


def run_context(config: Config) -> int | None:
    """The maximum sequence length of the policy, the reference and a teacher, if any has one. No weights are loaded."""
    models = dict.fromkeys(filter(None, [policy_files(config), reference_files(config), teacher_files(config)]))
    return min(filter(None, (usable_context(files.config()) for files in models)), default=None)
