"""The files, the models and the code that a run was given, and whether they have changed since."""

import re
from dataclasses import replace
from pathlib import Path

from conf.schema import Config, Teacher
from data.storage import digest_of, file_digest, user_path
from data.tokens.installing import use_template
from pipeline.config.settings import settings
from pipeline.runs.migrate import rewards_on_plain_base
from pipeline.runs.summary import LocalInput, Summary
from trainers.distributed.ranks import Ranks
from trainers.models import tiny
from trainers.models.files import ModelFiles
from trainers.models.precision import compute_precision
from trainers.models.roles import policy_files, reference_files, teacher_files
from trainers.models.vocabulary import load_vocabulary
from trainers.rewards.classifier import Classifier
from trainers.runtime.plugins import code_digest
from trainers.scoring.loaded import LoadedModel


def local_input(path: str) -> LocalInput | None:
    """None for a path that is not a local file or folder, such as a hub id."""
    local = user_path(path).resolve()
    return LocalInput(str(local), file_digest(local) if local.is_file() else None) if local.exists() else None


def local_inputs(config: Config) -> dict[str, LocalInput]:
    """The local data and models, by key, so that a later job can find and recognise them from any working folder."""
    is_input = re.compile(r"model\.(path|reference)|teacher\.path|data\.sources\..+\.(eval_)?path").fullmatch
    return {key: found for key, path, _ in settings(config) if is_input(key) and path and (found := local_input(path))}


def resolve_path(summary: Summary, key: str, path: str) -> str:
    """A path of a run's config, which may be relative to another working folder."""
    was, here = (summary.places or {}).get(key), user_path(path).resolve()
    return was.path if was and was.path != str(here) and Path(was.path).exists() else path


def code_digests(config: Config) -> dict[str, str]:
    """A digest of each imported function of the user's, by the key that names it."""
    names = {"mode.loss": config.mode.loss, "mode.algorithm": config.mode.algorithm}
    names |= {"agent.environment": config.agent.environment, "agent.function": config.agent.function}
    names |= {f"agent.tools[{at}]": name for at, name in enumerate(config.agent.tools or ())}
    names |= {f"reward.terms.{name}.function": term.function for name, term in config.reward.terms.items()}
    return {key: digest for key, name in names.items() if name and (digest := code_digest(name))}


def model_files(config: Config) -> dict[str, ModelFiles]:
    """Every model that the config names, by its key."""
    found, trust = [policy_files(config), reference_files(config)], config.model.trust_remote_code
    found += filter(None, [teacher_files(config)])
    for name, term in config.reward.terms.items():
        if term.path:
            found.append(ModelFiles(term.path, f"reward.terms.{name}.path", term.revision, trust))
    return {files.setting: files for files in found}


def revisions(models: dict[str, ModelFiles]) -> dict[str, str] | None:
    """The commit of each of these models that is on the hub, by its key, or for an adapter's base by KEY.base."""
    commits = {key if files.base() == files else f"{key}.base": files.base().commit() for key, files in models.items()}
    return {key: commit for key, commit in commits.items() if commit} or None


def metadata_digest(files: ModelFiles) -> str:
    """A hash of the sizes and times of a model's files, or of its hub commit. It reads no weights."""
    facts: list[object] = []
    for source in dict.fromkeys([files, files.base()]):
        folder = user_path(source.path)
        if source.path == tiny.NAME:
            facts.append(source.path)
        elif folder.is_dir():
            stats = {path.name: path.stat() for path in sorted(folder.iterdir()) if path.is_file()}
            facts += [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]
        elif commit := source.commit():
            facts.append(commit)
    return digest_of(facts)


def precision_key(config: Config, files: ModelFiles) -> str:
    """Where a summary's inputs hold a model's precision. A teacher may need fp32 although its student does not."""
    return "teacher.precision" if files == teacher_files(config) else "train.precision"


def rebuild_model(config: Config, summary: Summary, files: ModelFiles, ranks: Ranks) -> LoadedModel:
    """One of the run's models as the run of this summary loaded it, before any training."""
    precision = summary.inputs[precision_key(config, files)]
    config = replace(config, train=replace(config.train, precision=precision, layout="padded"))
    if files != teacher_files(config):
        config = replace(config, teacher=Teacher())  # its files may be gone
    vocabulary = load_vocabulary(config)
    vocabulary.stops += tuple(summary.added_stops or ())
    vocabulary.has_images = bool((data := summary.data) and (data.train.images or data.eval.images))
    if template := summary.added_template:
        use_template(vocabulary.tokenizer, template)
    return LoadedModel(config, files, vocabulary, ranks, summary.build_version)


def current_fingerprint(config: Config, summary: Summary, files: ModelFiles, ranks: Ranks) -> str:
    """The fingerprint that the run of this summary would record for a model now. It loads the weights."""
    for name, term in config.reward.terms.items():
        if files.setting == f"reward.terms.{name}.path":
            dtype, plain_base = compute_precision(config, ranks.device), rewards_on_plain_base(summary)
            return Classifier(files, term.label, ranks.device, dtype, plain_base=plain_base).fingerprint()
    return rebuild_model(config, summary, files, ranks).fingerprint()
