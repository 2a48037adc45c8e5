from functools import cache

import pytest

from data.image_store import images_of
from tests.images.families import write_family, write_pictures
from trainers.scoring.vision import Vision


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda family, seed=0: write_family(family, tmp_path_factory.mktemp("vision"), seed))


@pytest.fixture(autouse=True)
def store(tmp_path):
    """Four pictures lie beside the rows that the `run` fixture writes."""
    write_pictures(tmp_path, 4)
    with images_of(tmp_path / "cache"):
        yield


@pytest.fixture
def encoded(monkeypatch):
    """The images that reach a tower alone, to be packed."""
    seen, encode = [], Vision._encode
    monkeypatch.setattr(Vision, "_encode", lambda self, image: seen.append(image) or encode(self, image))
    return seen
