"""Which model a run's config names as its policy, its reference and its teacher."""

from conf.schema import Config
from trainers.models.files import ModelFiles


def policy_files(config: Config) -> ModelFiles:
    model = config.model
    return ModelFiles(model.path, "model.path", model.revision, model.trust_remote_code)


def reference_files(config: Config) -> ModelFiles:
    model = config.model
    if model.reference is None:
        return policy_files(config)
    return ModelFiles(model.reference, "model.reference", model.reference_revision, model.trust_remote_code)


def teacher_files(config: Config) -> ModelFiles | None:
    teacher, trust = config.teacher, config.model.trust_remote_code
    return ModelFiles(teacher.path, "teacher.path", teacher.revision, trust) if teacher.path else None


def trains_policy(config: Config) -> bool:
    """Whether the task trains, or plans to."""
    return config.task in ("train", "plan")
