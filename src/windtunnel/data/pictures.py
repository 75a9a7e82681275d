"""One image file as a viewer shows it, made square.

Logged models carry a copy of this file, so it imports only Pillow and NumPy.
A change to the pixels that it gives needs a new `inventory.FORMAT`.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, BinaryIO, Literal, cast

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

MOST_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")  # not EPS, which runs a program
# By EXIF orientation, from 2 up.
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
Box = tuple[int, int, int, int]  # left, top, width, height


class Unreadable(ValueError):
    """What is wrong with a file, as the rest of a sentence that starts with its name."""


def read_picture(file: Path | BinaryIO, size: int, resize: Literal["crop", "squash", "pad"]) -> NDArray[np.uint8]:
    """RGB pixels of shape (size, size, 3): what evaluation sees before normalisation."""
    with opened(file) as image:
        return np.array(_square(as_shown(image, 2 * size), size, resize))


def plain_jpeg_size(file: BinaryIO, size: int) -> tuple[int, int] | None:
    """Of a baseline colour JPEG that `read_picture` would only decode and make square. None for any other file."""
    with opened(file) as image:
        if image.format != "JPEG" or image.mode != "RGB" or image.info.get("progressive") or _turn(image):
            return None
        profile, (brightness, *colours) = image.info.get("icc_profile"), cast(JpegImageFile, image).layer
        # Other sampling is rare, and other names for the planes, or Adobe's mark, can mean that they hold RGB.
        usual = brightness[:3] in ((1, 1, 1), (1, 2, 1), (1, 2, 2)) and all(plane[1:3] == (1, 1) for plane in colours)
        if not usual or image.info.get("adobe_transform") == 0 or (profile and _transform(profile, "RGB")):
            return None
        # A large one is quicker read at a fraction of its size, and a batch of them would fill a GPU.
        return image.size if min(image.size) < 4 * size and image.width * image.height <= 32 * size**2 else None


@contextmanager
def opened(file: Path | BinaryIO) -> Iterator[Image.Image]:
    """Reads only the header. Damaged bytes make the decoders raise nearly any exception: all become Unreadable."""
    too_large = f"has more than {MOST_PIXELS:,} pixels"
    try:
        with Image.open(file, formats=_formats()) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Unreadable(too_large)
            yield image
    except (Unreadable, FileNotFoundError, PermissionError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise Unreadable(too_large) from error
    except UnidentifiedImageError as error:
        raise Unreadable("is damaged, or not an image of a kind that can be read") from error
    except Exception as error:
        raise Unreadable(f"is cut short or damaged ({str(error)[:100] or type(error).__name__})") from error


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


def as_shown(image: Image.Image, least: int) -> Image.Image:
    """Upright, in eight bits of sRGB, over white where transparent. A JPEG may shrink, to no side below `least`."""
    image.draft(None, (least, least))
    image.load()
    if turn := _turn(image):
        image = image.transpose(Image.Transpose[turn])
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):
        image = _eight_bits(image)
    if not image.has_transparency_data:
        return _in_srgb(image, profile)
    layered = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(_in_srgb(layered.convert(layered.mode[:-1]), profile), mask=layered.getchannel("A"))
    return page


def _turn(image: Image.Image) -> str | None:
    """Not by `exif_transpose`, which writes the metadata anew and fails on flaws in it that viewers ignore."""
    with suppress(Exception):
        return dict(enumerate(_TURNS, 2)).get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would turn every level above 255 white."""
    levels, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= levels.min() <= levels.max() <= white:
        raise Unreadable(f"has levels outside 0 to {white:,}, so nothing says which is black and which white")
    grey = Image.fromarray(np.rint(levels * np.float32(255 / white)).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(levels != clear))
    return grey


def _in_srgb(image: Image.Image, profile: Any) -> Image.Image:
    if image.mode not in ("RGB", "L", "CMYK", "LAB"):
        image = image.convert("RGB")
    if profile and isinstance(profile, bytes) and (transform := _transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> Any:
    """None for sRGB itself, and for a profile that is damaged or does not fit, which viewers ignore too."""
    from PIL import ImageCms

    with suppress(ImageCms.PyCMSError, OSError, ValueError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not ImageCms.getProfileDescription(source).startswith("sRGB"):
            target = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(source, target, mode, "RGB", flags=ImageCms.Flags.NOCACHE)  # for threads
    return None


def square_boxes(width: int, height: int, size: int, resize: str) -> tuple[Box, Box]:
    """The part of the image that is read, and the part of the square that it fills."""
    image, square = (0, 0, width, height), (0, 0, size, size)
    if resize == "squash":
        return image, square
    if resize == "crop":
        side = min(width, height)
        return ((width - side) // 2, (height - side) // 2, side, side), square
    wide, high = (max(1, round(side * size / max(width, height))) for side in (width, height))
    return image, ((size - wide) // 2, (size - high) // 2, wide, high)


def _square(image: Image.Image, size: int, resize: str) -> Image.Image:
    (left, top, width, height), filled = square_boxes(*image.size, size, resize)
    if (width, height) != image.size:
        image = image.crop((left, top, left + width, top + height))
    page = Image.new("RGB", (size, size))
    page.paste(image.resize(filled[2:], Image.Resampling.BILINEAR), filled[:2])
    return page
