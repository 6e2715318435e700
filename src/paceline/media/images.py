"""Decoding images."""

import contextlib
import importlib
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from paceline.errors import PromptError
from paceline.media import formats

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def decode_image(data: bytes, max_pixels: int) -> NDArray[np.uint8]:
    """uint8 [height, width, 3], upright and contiguous. Of several frames, the first."""
    name = formats.name_of(data)
    if name is None or name not in formats.IMAGES:
        raise formats.unreadable("image", name, formats.IMAGES)
    # Not Image.open, which holds every image to a limit that belongs to the whole process.
    stem = "WebP" if name == "WebP" else name.title()
    reader = getattr(importlib.import_module(f"PIL.{stem}ImagePlugin"), f"{stem}ImageFile")
    with _decoding(f"{name} image"), reader(io.BytesIO(data)) as picture:
        width, height = picture.size
        if width * height > max_pixels:
            raise PromptError(
                f"The image has {width} x {height} pixels, more than image_max_pixels "
                f"({max_pixels:,})."
            )
        return np.array(_upright_rgb(picture), np.uint8)


def scale_image(pixels: NDArray[np.uint8], factor: float) -> NDArray[np.uint8]:
    """Multiply both sides by `factor`, but keep at least one pixel."""
    from PIL import Image

    height, width = (max(1, round(side * factor)) for side in pixels.shape[:2])
    return np.array(Image.fromarray(pixels).resize((width, height)), np.uint8)


def as_file(picture: "Picture") -> bytes:
    """A file that decodes to what the picture shows."""
    file = io.BytesIO()
    with _decoding("image"):
        _upright_rgb(picture).save(file, "BMP")
    return file.getvalue()


@contextlib.contextmanager
def _decoding(subject: str) -> Iterator[None]:
    from PIL.Image import DecompressionBombError, DecompressionBombWarning

    try:
        yield
    except PromptError:
        raise
    except (DecompressionBombError, DecompressionBombWarning, MemoryError) as error:
        raise PromptError(f"The {subject} has too many pixels to be decoded.") from error
    except Exception as error:  # Pillow's readers fail on a bad file in many ways.
        raise PromptError(f"The {subject} is damaged or cut short.") from error


def _upright_rgb(picture: "Picture") -> "Picture":
    from PIL.Image import Transpose

    picture.load()  # first, since this turns a TIFF and drops its tag
    turn = None
    with contextlib.suppress(Exception):  # a photo is worth more than its damaged tags
        turn = _TURNS.get(picture.getexif().get(_ORIENTATION_TAG, 1))
    rgb = _rgb(picture)
    return rgb.transpose(Transpose[turn]) if turn else rgb


def _rgb(picture: "Picture") -> "Picture":
    from PIL import Image

    if picture.mode.startswith(("I", "F")):
        return Image.fromarray(_grey_bytes(picture)).convert("RGB")
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    layer, paper = picture.convert("RGBA"), Image.new("RGB", picture.size, "white")
    paper.paste(layer, mask=layer)
    return paper


def _grey_bytes(picture: "Picture") -> NDArray[np.uint8]:
    """Pillow would cut deep greys off at 255, which leaves them nearly all white."""
    values = np.nan_to_num(np.array(picture, np.float32), copy=False, posinf=0, neginf=0)
    brightest = float(values.max())
    if picture.mode.startswith("I;16"):
        white = 65535.0
    else:  # these have no range of their own
        white = next((usual for usual in (1.0, 255.0, 65535.0) if brightest <= usual), brightest)
    if isinstance(unseen := picture.info.get("transparency"), int):
        values[values == unseen] = white
    grey: NDArray[np.uint8] = np.rint(values.clip(0) * (255 / white)).astype(np.uint8)
    return grey
