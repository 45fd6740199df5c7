"""Decoding pictures, so that one picture gives the same frame however it was saved."""

import warnings
from collections.abc import Sequence
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from attnpolicy.area import Pixels
from attnpolicy.errors import InputError

MAX_PIXELS = 4096 * 4096  # twice a 4K frame; checked in the header, before any memory is spent


def decode(data: bytes, formats: Sequence[str], source: str = "The frame", max_pixels: int = MAX_PIXELS) -> Pixels:
    """Return RGB pixels, upright by the EXIF orientation. Alpha is dropped, and 16 bits become 8."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(BytesIO(data), formats=tuple(formats)) as image:
            if image.width * image.height > max_pixels:
                raise Image.DecompressionBombError
            ImageOps.exif_transpose(image, in_place=True)
            # Pillow's own conversion would clip these to white. It widens a PGM's 16 bits to 32.
            if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
                return np.dstack([(np.asarray(image) >> 8).astype(np.uint8)] * 3)
            if image.mode in ("I", "F"):
                raise ValueError("its 32-bit pixels have no known range")
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except Image.DecompressionBombError:
        raise InputError(f"{source} has more than {max_pixels:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise InputError(f"{source} is not a {' or '.join(formats)} image.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:  # Pillow's decoders raise all of these
        raise InputError(f"{source} cannot be decoded: {error}. Is the image complete?") from None
