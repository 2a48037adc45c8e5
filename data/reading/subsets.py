"""What a source's `subset` names in a hub dataset: one of its configs, or else a folder."""

from contextlib import suppress
from typing import Any

from conf.schema import Source
from data.errors import UserError, first_line

_LISTED = 60


def open_builder(source: Source, place: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The library's builder for the source's subset at `place`, and the option that chose that subset."""
    import datasets

    choices = [{"data_dir": source.subset}]
    if source.subset and "/" not in source.subset:  # no config's name has a slash
        choices.insert(0, {"name": source.subset})
    errors = []
    for choice in choices:
        try:
            return datasets.load_dataset_builder(place, **choice, **options), choice
        except (ConnectionError, datasets.exceptions.DatasetNotFoundError) as error:
            raise not_loading(source, place, error) from error
        except Exception as error:  # the library passes on whatever the network and its readers raise
            errors.append(error)
    configs = []
    with suppress(Exception):
        configs = datasets.get_dataset_config_names(place, revision=options["revision"])
    # Without the hub, the library calls any dataset's one config `default`.
    is_missing = isinstance(errors[-1], datasets.data_files.EmptyDatasetError)
    if source.subset and source.subset not in configs and (is_missing or configs not in ([], ["default"])):
        problem = f"has no subset {source.subset}, as a config or as a folder"
    elif not source.subset and len(configs) > 1:
        problem = "has several configs, and no default"
    else:
        raise not_loading(source, place, errors[0 if source.subset in configs else -1]) from errors[-1]
    listed = ", ".join(configs[:_LISTED]) + (f" and {len(configs) - _LISTED:,} more" if len(configs) > _LISTED else "")
    raise UserError(
        f"{source.path} {problem}. "
        + (f"Its configs are: {listed}. " if configs else "")
        + "Name one in the source's subset, which for data.path is data.sources.local.subset."
    ) from errors[-1]


def not_loading(source: Source, place: str, error: Exception) -> UserError:
    name, subset = source.path, f" (subset {source.subset})" if source.subset else ""
    if place != name:
        return UserError(
            f"{name}{subset} does not load as a dataset from {place}: {first_line(error)}\nCheck its files."
        )
    return UserError(
        f"{name}{subset} is not a path here, and does not load as a dataset from the hub: {first_line(error)}\n"
        f"Check the name and the network, or put a copy in $PREFTUNE_DATA_ROOT/{name}."
    )
