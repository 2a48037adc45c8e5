"""What images add to preparing a split: a model that can read them, and a cache entry that notices when they change."""

import json
from contextlib import suppress
from pathlib import Path

from data.corpus.stats import SplitStats
from data.errors import UserError
from data.reading.images import UNREACHABLE, ImageSources, are_unchanged
from data.reading.rows import Row
from data.storage import write_text
from data.tokens.drafts import NeedsProcessorTemplate
from data.tokens.encoder import Encoder
from data.tokens.extensions import without_extension
from data.tokens.images import image_format


def check_model(row: Row, encoder: Encoder) -> None:
    """Refuse a row with images if the model takes none."""
    if not (images := image_format(encoder.tokenizer)):
        raise UserError(
            f"{row.where} has an image, and the model takes only text. Name a vision model, as in model=smolvlm. If "
            "the text makes sense without its images, set data.columns.images=none."
        )
    template, config, own = encoder.drafter.template, encoder.config, images.processor.chat_template
    if config.template or config.chat is False or not isinstance(own, str):
        return
    if not (template and template.shows_images("user")) and without_extension(own) != without_extension(
        str(encoder.tokenizer.chat_template)
    ):
        raise NeedsProcessorTemplate("The data have images, which the tokenizer's chat template does not place.")


def record_images(table: Path, stats: SplitStats, sources: ImageSources | None, encoder: Encoder) -> None:
    """Write beside a cache entry which images it was made from, and for which processor."""
    stats.reads_images = bool(sources and (sources.files or sources.stored)) or UNREACHABLE in stats.dropped
    if sources and stats.reads_images:
        write_text(table.with_suffix(".images"), json.dumps([_processor(encoder), sources.to_stored()]))


def are_current(table: Path, stats: SplitStats, encoder: Encoder) -> bool:
    """Whether a cache entry's images and processor are unchanged. Downloads that failed the run are tried again."""
    if not stats.reads_images:
        return True
    if stats.dropped[UNREACHABLE] > max(1, encoder.config.max_dropped * stats.rows) or not stats.examples:
        return False
    with suppress(OSError, ValueError, LookupError, TypeError):
        processor, sources = json.loads(table.with_suffix(".images").read_text())
        return processor == _processor(encoder) and are_unchanged(sources)
    return False


def _processor(encoder: Encoder) -> str | None:
    return images.fingerprint if (images := image_format(encoder.tokenizer)) else None
