"""A run's tokenizer and prepared examples."""

from dataclasses import dataclass

from data.corpus.corpus import Corpus
from data.corpus.rendering import Rendering
from trainers.models.vocabulary import Vocabulary


@dataclass
class RunData:
    vocabulary: Vocabulary
    rendering: Rendering
    train: Corpus  # empty in an evaluation that does not need it
    held_out: Corpus
