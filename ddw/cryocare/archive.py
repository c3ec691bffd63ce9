"""The MODEL.tar.gz that the calling programs hand from a training job to a prediction job."""

import io
import tarfile
import zipfile
import zlib
from pathlib import Path

from ddw.errors import InputError, reading
from ddw.storage.atomic import make_folder, write_file

MEMBER = "ddw-model.ckpt"  # the only one; a checkpoint names the version of its own format
MAX_CHECKPOINT_BYTES = 2**32


def pack(checkpoint: Path, path: Path) -> None:
    with reading(checkpoint):
        content = checkpoint.read_bytes()
    buffer, member = io.BytesIO(), tarfile.TarInfo(MEMBER)
    member.size, member.mtime = len(content), int(checkpoint.stat().st_mtime)
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        archive.addfile(member, io.BytesIO(content))
    write_file(path, buffer.getbuffer())


def checkpoint_in(path: Path, folder: Path) -> Path:
    """Unpacks into `folder`, unless `path` is a checkpoint itself."""
    with reading(path), path.open("rb") as stream:
        is_gzip = stream.read(2) == b"\x1f\x8b"
    if not is_gzip and zipfile.is_zipfile(path):
        return path
    try:
        with tarfile.open(path) as archive:
            member = archive.next()
            ours = member and member.name == MEMBER and member.size <= MAX_CHECKPOINT_BYTES
            unpacked = archive.extractfile(member) if member and ours and member.isfile() else None
            content = unpacked.read() if unpacked else None
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        raise InputError(f"{path} is damaged, or is not a model. Train again.") from error
    if content is None:
        raise InputError(
            f"{path} is not a model of ddw; cryoCARE's own models cannot be used. Run the "
            "training job again with these executables."
        )
    write_file(make_folder(folder) / MEMBER, content)
    return folder / MEMBER
