"""Checking the zip archives that `torch.save` writes, since `torch.load` skips their checksums."""

import io
import zipfile


def verified(content: bytes) -> io.BytesIO:
    """The archive as a stream. Raises if a byte of it has changed."""
    stream = io.BytesIO(content)
    with zipfile.ZipFile(stream) as archive:
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(damaged)
    stream.seek(0)
    return stream
