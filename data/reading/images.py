"""Reads the images that cells name or hold: paths, addresses, bytes and base64."""

import base64
import binascii
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from data import image_store, pictures
from data.errors import Drop, UserError, excerpt
from data.image_store import MISSING
from data.images import MARK
from data.reading.rows import DATA_URL
from data.storage import digest_of, make_folder, user_path, write_text

NOT_FETCHED, UNREACHABLE = "an image's address", "an image that cannot be fetched"
_BARE_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/=\s-]{32,}")  # PNG, JPEG, GIF and WebP
_SOURCE_KEYS = ("bytes", "data", "base64", "image", "image_url", "url", "path", "source", "value")
_TIMEOUT = 30


def source_in(cell: object) -> Any:
    """The bytes or the text that stands for one image, from inside any dicts. None if there is neither."""
    if isinstance(cell, dict):
        return next(filter(None, (source_in(cell.get(key)) for key in _SOURCE_KEYS)), None)
    return (
        cell.strip() or None if isinstance(cell, str) else cell if isinstance(cell, bytes | pictures.Picture) else None
    )


def is_inline(source: object) -> bool:
    """Whether a source is the image itself."""
    return bool(DATA_URL.match(source) or _BARE_BASE64.fullmatch(source)) if isinstance(source, str) else bool(source)


def is_address(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def content_of(source: Any) -> bytes:
    """The file of an inline source."""
    if not isinstance(source, str):
        return source if isinstance(source, bytes) else pictures.encode(source)
    text = found[1] if (found := DATA_URL.match(source)) else source
    try:
        return base64.urlsafe_b64decode(text + "==")
    except (binascii.Error, ValueError) as error:
        raise Drop(pictures.BROKEN) from error


class ImageSources:
    """Puts images in the store, and remembers where they came from, so that a cache can tell when they change."""

    def __init__(self, fetches: bool) -> None:
        self.fetches = fetches
        self.files: dict[str, tuple[list[int] | None, str | None]] = {}  # each path tried, with its stamp and hash
        self.stored: set[str] = set()  # the hashes of the others

    def digest(self, source: Any, origin: str) -> str:
        """A path is relative to the data file `origin`, or else to the working folder. Raises Drop."""
        if isinstance(source, str) and (mark := MARK.fullmatch(source)):
            return mark[1]
        if is_inline(source) or is_address(source):
            digest = self._fetched(source) if is_address(source) else image_store.add_bytes(content_of(source))
            self.stored.add(digest)
            return digest
        for path in _places(source, Path(origin).parent):
            if str(path) not in self.files:
                self.files[str(path)] = (stamp := _stamp(path)), _added(path, stamp[0]) if stamp else None
            if found := self.files[str(path)][1]:
                return found
        raise Drop(MISSING) from FileNotFoundError(f"{excerpt(source, 120)} is no file")

    def to_stored(self) -> dict[str, Any]:
        return {"files": self.files, "stored": sorted(self.stored)}

    def _fetched(self, address: str) -> str:
        if not self.fetches:
            raise Drop(NOT_FETCHED) from ValueError(address)
        note = image_store.cache_folder() / "addresses" / digest_of(address)
        if note.exists() and image_store.is_stored(digest := note.read_text()):
            return digest
        digest = image_store.add_bytes(_download(address))
        make_folder(note.parent, "cache_dir")
        write_text(note, digest)
        return digest


def are_unchanged(stored: dict[str, Any]) -> bool:
    """Whether what `ImageSources.to_stored` recorded still holds. If so, the store can find those images."""
    for path, (stamp, digest) in stored["files"].items():
        if _stamp(Path(path)) != stamp:
            return False
        if digest:
            image_store.link(digest, Path(path))
    return all(map(image_store.is_stored, stored["stored"]))


def _places(text: str, folder: Path) -> Iterator[Path]:
    text = url2pathname(urlsplit(text).path) if text.startswith("file://") else text
    for path in map(user_path, dict.fromkeys((text, text.replace("\\", "/")))):
        yield from (folder / path, path)


def _stamp(path: Path) -> list[int] | None:
    with suppress(OSError, ValueError):
        if path.is_file():
            return [(stat := path.stat()).st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns]
    return None


def _added(path: Path, size: int) -> str:
    if size > pictures.MAX_BYTES:
        raise Drop(pictures.OVERSIZED) from ValueError(f"{path} has {size:,} bytes")
    try:
        return image_store.add_file(path)
    except PermissionError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}. Check its permissions.") from error


def _download(address: str) -> bytes:
    import httpx

    content = bytearray()
    try:
        with httpx.stream("GET", address, follow_redirects=True, timeout=_TIMEOUT) as response:
            for part in response.raise_for_status().iter_bytes():
                content += part
                if len(content) > pictures.MAX_BYTES:
                    raise Drop(pictures.OVERSIZED) from ValueError(address)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise Drop(UNREACHABLE) from error
    return bytes(content)
