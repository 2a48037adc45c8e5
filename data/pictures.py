"""Image files as a viewer shows them: upright, in RGB, and on white where they are transparent."""

import base64
import io
import warnings
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps

from data.errors import Drop

Picture = Image.Image
BROKEN, OVERSIZED = "broken image", "oversized image"
MAX_PIXELS = 89_000_000  # beyond which Pillow suspects a decompression bomb
MAX_BYTES = 256_000_000
# Pillow would run another program for some formats.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def _opened(content: bytes) -> Picture:
    with warnings.catch_warnings(action="ignore"):
        Image.init()
        return Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN])


def format_of(content: bytes) -> str | None:
    """The format that a file's header gives, in lower case."""
    with suppress(Exception):  # a decoder may raise anything
        return str(_opened(content).format).lower().replace("mpo", "jpeg")
    return None


def decode(content: bytes) -> Picture:
    """Raises Drop. Of an animation, this is the first frame."""
    try:
        picture = _opened(content)
        if picture.width * picture.height > MAX_PIXELS:
            raise Image.DecompressionBombError(f"{picture.width} x {picture.height} pixels")
        return as_viewed(picture)
    except Image.DecompressionBombError as error:
        raise Drop(OVERSIZED) from error
    except Image.UnidentifiedImageError:
        raise Drop(BROKEN) from ValueError(f"it is none of {', '.join(_FORMATS)}")
    except Exception as error:
        raise Drop(BROKEN) from error


def as_viewed(picture: Picture) -> Picture:
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):  # Pillow would clip 16 bits to 8
        picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    profile = picture.info.get("icc_profile")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers ignore a profile that does not fit
            given = picture if picture.mode in ("CMYK", "L") else picture.convert("RGB")
            srgb = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(given, io.BytesIO(profile), srgb, outputMode="RGB") or picture
    picture = picture.convert("RGB")
    picture.info = {}
    return picture


def encode(picture: Picture) -> bytes:
    """As a file, without loss. A picture that has only been opened is the file that it was opened from."""
    if getattr(picture, "tile", None) and not picture.tell() and (name := getattr(picture, "filename", None)):
        with open(name, "rb") as stream:  # noqa: PTH123 - the name may be bytes
            return stream.read()
    as_viewed(picture).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()


def data_url(content: bytes) -> str:
    return f"data:image/{format_of(content) or 'png'};base64,{base64.b64encode(content).decode()}"


def thumbnail_url(picture: Picture, side: int) -> str:
    """A JPEG of at most this width and height."""
    (small := picture.copy()).thumbnail((side, side))
    small.save(buffer := io.BytesIO(), "JPEG", quality=90)
    return data_url(buffer.getvalue())
