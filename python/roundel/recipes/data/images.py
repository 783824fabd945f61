"""Turns photos as people have them into square RGB arrays."""

import io
import math
import warnings
from collections.abc import Collection
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 2**27

# Pillow reads many more, some of them by starting another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_ZOOM = 0.3

Pixels = NDArray[np.uint8]

# Damaged metadata does not stop a photo from being read, and the size is checked here.
warnings.filterwarnings("ignore", module=r"PIL\.")


class UnreadableError(Exception):
    pass


def load_image(source: Path | bytes, size: int, crops: bool = False) -> Pixels:
    """The upright image in a square of `size`: all of it, centred on black, or else its middle."""
    try:
        image = _decode(source, size)
    except UnreadableError:
        raise
    except UnidentifiedImageError:
        raise UnreadableError("not an image in a known format") from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise UnreadableError(getattr(error, "strerror", None) or str(error)) from None
    if crops:
        return np.asarray(ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR))
    scale = size / max(image.size)
    width, height = (max(1, round(side * scale)) for side in image.size)
    square = Image.new("RGB", (size, size))
    fitted = image.resize((width, height), Image.Resampling.BILINEAR)
    square.paste(fitted, ((size - width) // 2, (size - height) // 2))
    return np.asarray(square)


def _decode(source: Path | bytes, size: int) -> Image.Image:
    if isinstance(source, Path) and source.exists() and not source.is_file():
        raise UnreadableError("not a regular file")  # Opening a pipe would block.
    Image.init()
    formats = [each for each in _FORMATS if each in Image.OPEN]
    with Image.open(
        io.BytesIO(source) if isinstance(source, bytes) else source, "r", formats
    ) as file:
        if file.width * file.height > MAX_PIXELS:
            raise UnreadableError(f"more than the limit of {MAX_PIXELS} pixels")
        file.draft(None, (2 * size, 2 * size))  # A large JPEG is decoded at a fraction of its size.
        file.load()
        try:
            image = ImageOps.exif_transpose(file)
        except Exception:  # The pixels are sound, and only the metadata is not.
            image = file.copy()
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image, np.float32)
        white = next(each for each in (1, 255, 65535, values.max()) if values.max() <= each)
        white = 65535 if image.mode.startswith("I;16") else white
        image = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def augment(pixels: Pixels, kinds: Collection[str], random: np.random.Generator) -> Pixels:
    if ("hflip" in kinds or "hvflip" in kinds) and random.random() < 0.5:
        pixels = pixels[:, ::-1]
    if ("vflip" in kinds or "hvflip" in kinds) and random.random() < 0.5:
        pixels = pixels[::-1]
    if "rotate" not in kinds and "zoom" not in kinds:
        return pixels
    angle = random.uniform(-math.pi, math.pi) if "rotate" in kinds else 0.0
    scale = random.uniform(1 - _ZOOM, 1 + _ZOOM) if "zoom" in kinds else 1.0
    cos, sin, middle = scale * math.cos(angle), scale * math.sin(angle), len(pixels) / 2
    matrix = (cos, -sin, middle * (1 - cos + sin), sin, cos, middle * (1 - sin - cos))
    image = Image.fromarray(np.ascontiguousarray(pixels))
    return np.asarray(
        image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    )
