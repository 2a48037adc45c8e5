"""Loads the policy and its reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from data.errors import UserError
from pipeline.process.console import activity, say
from pipeline.runs.inputs import precision_key
from pipeline.runs.run import Run
from pipeline.runs.summary import ReferenceCounts
from trainers.models.files import ModelFiles
from trainers.models.precision import precision_name
from trainers.models.roles import policy_files, reference_files, teacher_files
from trainers.models.targets import adapted_counts
from trainers.models.vocabulary import Vocabulary
from trainers.runtime.memory import free_memory
from trainers.scoring.loaded import LoadedModel
from trainers.scoring.reference import ReferenceScores
from trainers.training.snapshot import TrainedWeights

T = TypeVar("T")


def load_model(run: Run, vocabulary: Vocabulary, files: ModelFiles) -> tuple[LoadedModel, str]:
    """One of the run's models, with its fingerprint. A resumed or continued run must find the same model."""
    is_own = files != teacher_files(run.config)  # a continued run may have another teacher
    inherited, key = run.parent.summary.inputs if run.parent and is_own else {}, precision_key(run.config, files)
    version, precision = run.summary.build_version, (inherited | run.summary.inputs).get(key)
    with activity(f"Loading {files.path}"):
        model = LoadedModel(run.config, files, vocabulary, run.ranks, version, pinned=precision)
        fingerprint = model.fingerprint()
    if inherited.get(files.setting, fingerprint) != fingerprint:
        raise UserError(
            f"The model at {files.setting}={files.path} is not the one that {run.config.continue_from} began with, "
            f"or not in its precision ({precision}), or a chat template has given it other tokens. Restore that, or "
            "start a new run from that run's model/, with model.path in place of continue_from."
        )
    run.record_input(key, precision_name(model.scorer.precision), "The precision in use")
    run.record_input(files.setting, fingerprint, f"The model at {files.setting}={files.path}")
    return model, fingerprint


class Reference:
    """The reference of a policy that is already loaded. Create it before the policy is trained or restored.

    Under LoRA, the default reference is the policy with its initial adapter weights. Any other reference is loaded for
    each use, so that it takes no memory in between, unless `keep` is set.
    """

    def __init__(self, run: Run, policy: LoadedModel, *, keep: bool = False) -> None:
        self.run, self.policy, model = run, policy, run.config.model
        shares_base = model.lora.rank and model.reference is None and run.config.task == "train"
        self._initial = TrainedWeights(policy.scorer.model) if shares_base else None
        self._kept = self._load() if keep and not shares_base else None

    def use(self, work: Callable[[LoadedModel], T]) -> T:
        if self._initial:
            with self._initial.restored():
                return work(self.policy)
        if self._kept:
            return work(self._kept)
        result = work(self._load())
        free_memory()
        return result

    def _load(self) -> LoadedModel:
        return load_model(self.run, self.policy.vocabulary, reference_files(self.run.config))[0]


@dataclass
class Models:
    policy: LoadedModel
    reference: Reference


def load_models(
    run: Run, vocabulary: Vocabulary, use_reference: Callable[[LoadedModel, str], None], *, keep_reference: bool = False
) -> Models:
    """Load the reference for `use_reference`, and then the policy. A separate reference is freed in between."""
    model, fingerprint = load_model(run, vocabulary, reference_files(run.config))
    use_reference(model, fingerprint)
    if run.config.model.reference is not None:
        del model
        free_memory()
        model, _ = load_model(run, vocabulary, policy_files(run.config))
    run.summary.layout = "packed" if model.scorer.packed else "padded"
    if adapted := adapted_counts(model.scorer.model):
        run.summary.adapted = adapted
        say(f"LoRA adapts {', '.join(f'{count} {name}' for name, count in adapted.items())}.")
    run.write_summary()
    return Models(model, Reference(run, model, keep=keep_reference))


def reference_counts(reference: ReferenceScores, earlier: ReferenceCounts | None = None) -> ReferenceCounts:
    """How many sequences were scored and how many were cached, with those of earlier rounds."""
    earlier = earlier or ReferenceCounts()
    return ReferenceCounts(earlier.scored + reference.scored, earlier.cached + reference.cached)
