"""Small images as addresses that a page holds. Their first row is at the bottom, as in IMOD."""

import base64
import io
from typing import Any

from PIL import Image
from torch import Tensor
from torch.nn import functional

_TINTED_BELOW, _TINTS = 0.5, 8


def jpeg(levels: Tensor, quality: int = 80) -> str:
    """Of levels from 0 to 1."""
    return _address(_image(levels), "jpeg", quality=quality, optimize=True)


def outline(mask: Tensor) -> str:
    """A line along the mask's edge."""
    inside = (mask >= 0.5).float()[None]
    edge = functional.max_pool2d(inside, 3, 1, 1) + functional.max_pool2d(-inside, 3, 1, 1)
    image = _image(edge[0] / 255)
    image.putpalette([0, 0, 0, 213, 94, 0])
    return _address(image, "png", transparency=bytes([0, 230]), bits=1)


def tint(confidence: Tensor) -> str:
    """Clear from `_TINTED_BELOW` up, and ever more orange below it, in a few steps."""
    doubt = (1 - confidence / _TINTED_BELOW).clamp(0, 1)
    image = _image((doubt * (_TINTS - 1)).round() / 255)
    image.putpalette([230, 159, 0] * _TINTS)
    return _address(image, "png", transparency=bytes(range(0, 20 * _TINTS, 20)), bits=4)


def _image(levels: Tensor) -> Image.Image:
    return Image.fromarray((255 * levels.clamp(0, 1)).round().byte().flip(0).numpy())


def _address(image: Image.Image, kind: str, **options: Any) -> str:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
