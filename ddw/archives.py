"""The zip archives in which torch stores tensors."""

import io
import zipfile
from typing import Any

import torch


def archived(value: Any) -> memoryview:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getbuffer()


def unarchived(content: bytes) -> Any:
    """Never runs code from the archive. Damage raises an exception of any type."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:  # torch skips the checksums
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(damaged)
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
