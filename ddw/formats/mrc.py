"""MRC volumes, read and written a block at a time so that memory does not follow their size."""

import bz2
import gzip
import hashlib
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import BufferedIOBase
from pathlib import Path
from typing import Self

import numpy as np
from mrcfile.dtypes import HEADER_DTYPE
from mrcfile.utils import data_dtype_from_header, machine_stamp_from_byte_order, mode_from_dtype

from ddw import heartbeat
from ddw.errors import InputError, reading
from ddw.formats import imod
from ddw.formatting import shape_text
from ddw.storage.atomic import Bytes, Draft

MAX_EDGE = 16384
MAX_VOXELS = 2**37  # 8192 × 8192 × 2048
HEADER_BYTES = HEADER_DTYPE.itemsize

_MODES = (0, 1, 2, 6, 12)
_SAMPLE_BYTES = 2**20
_GZIP, _BZIP2 = b"\x1f\x8b\x08", b"BZh"
_MAX_GZIP_RATIO = 1032


@dataclass(frozen=True)
class Moments:
    """Statistics that can be gathered a block at a time, and merged in any grouping."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # the sum of squared differences from the mean
    low: float = math.inf
    high: float = -math.inf

    @classmethod
    def of(cls, block: np.ndarray) -> "Moments":
        total = cls()
        for plane in block if block.ndim > 2 else [block]:
            values = plane.astype(np.float64).ravel()
            low, high, mean = float(values.min()), float(values.max()), float(values.mean())
            values -= mean
            squares = np.einsum("i,i", values, values)  # with @, idle BLAS threads would spin
            total += cls(values.size, mean, float(squares), low, high)
        return total

    def __add__(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / max(count, 1)
        squares = self.squares + other.squares + gap * gap * self.count * share
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Moments(count, self.mean + gap * share, squares, low, high)

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / max(self.count, 1))


@dataclass(frozen=True)
class Placement:
    """The header fields that put a volume in space, each in the header's xyz order."""

    voxel_size: tuple[float, ...] = (0.0, 0.0, 0.0)
    origin: tuple[float, ...] = (0.0, 0.0, 0.0)
    start: tuple[int, ...] = (0, 0, 0)
    axis_map: tuple[int, ...] = (1, 2, 3)

    def with_voxel_size(self, size: float) -> Self:
        """A size that is known from elsewhere beats the header's. 0 is no size."""
        agrees = not size or math.isclose(size, self.voxel_size[0], rel_tol=1e-6)
        return self if agrees else replace(self, voxel_size=(size,) * 3)


@dataclass(frozen=True)
class MrcFile:
    """A checked header. `shape` is (sections, rows, columns), the file's z, y and x."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    data_offset: int
    placement: Placement
    labels: tuple[str, ...]

    @classmethod
    def open(cls, path: Path | str) -> Self:
        path = Path(path)
        header = _read_header(path)
        file = cls(
            path,
            (int(header.nz), int(header.ny), int(header.nx)),
            data_dtype_from_header(header),
            HEADER_BYTES + max(int(header.nsymbt), 0),
            _placement(header),
            tuple(text.decode("ascii", "replace").strip() for text in header.label if text.strip()),
        )
        file._check_size()
        if header.mode == 0 and not imod.bytes_are_signed(header, file._middle_bytes):
            return replace(file, dtype=np.dtype(np.uint8))
        return file

    @property
    def voxel_size(self) -> float:
        """In ångström; 0 when the header does not say."""
        return self.placement.voxel_size[0]

    @property
    def compressed(self) -> bool:
        """Such a file is unpacked from its start for every read, so reads should be few."""
        with _opened(self.path) as stream:
            return isinstance(stream, gzip.GzipFile | bz2.BZ2File)

    def read(self, box: Sequence[range] = ()) -> np.ndarray:
        """As in `VoxelSource`. Only the sections may have a step."""
        sections, rows, columns = *box, *map(range, self.shape[len(box) :])
        block = np.empty((len(sections), len(rows), len(columns)), np.float32)
        plane = np.empty((len(rows), self.shape[2]), self.dtype)
        with _opened(self.path) as stream:
            for index, section in enumerate(sections):
                first_row = section * self.shape[1] + rows.start
                stream.seek(self.data_offset + first_row * self.shape[2] * self.dtype.itemsize)
                if stream.readinto(plane.view(np.uint8).data) != plane.nbytes:
                    raise InputError(f"{self.path} is cut short. Copy or reconstruct it again.")
                block[index] = plane[:, columns.start : columns.stop]
                heartbeat.beat()
                if not np.isfinite(block[index]).all():
                    raise InputError(
                        f"{self.path} holds NaN or infinite voxels (section {section}). "
                        "Reconstruct it again, or replace them with its mean."
                    )
        return block

    def fingerprint(self) -> str:
        """Changes when the file does: a hash of its size, its date and samples of its bytes."""
        with reading(self.path), self.path.open("rb") as stream:
            status = os.fstat(stream.fileno())
            digest = hashlib.sha256(f"{status.st_size} {status.st_mtime_ns}".encode())
            for part in range(16):
                stream.seek(status.st_size * part // 16)
                digest.update(stream.read(4096))
        return digest.hexdigest()[:16]

    def _middle_bytes(self) -> bytes:
        count = math.prod(self.shape) * self.dtype.itemsize
        with _opened(self.path) as stream:
            stream.seek(self.data_offset + max(count - _SAMPLE_BYTES, 0) // 2)
            return stream.read(min(count, _SAMPLE_BYTES))

    def _check_size(self) -> None:
        check_shape(self.path, self.shape)
        needed = self.data_offset + math.prod(self.shape) * self.dtype.itemsize
        held = self.path.stat().st_size
        with self.path.open("rb") as stream:
            room = {_GZIP: held * _MAX_GZIP_RATIO, _BZIP2: needed}.get(stream.read(3), held)
        if room < needed:
            raise InputError(
                f"{self.path} is cut short: its header claims {shape_text(self.shape)} voxels "
                f"({needed:,} bytes), but it holds {held:,} bytes. Copy or reconstruct it again."
            )


def check_shape(name: Path | str, shape: Sequence[int]) -> None:
    if max(shape) > MAX_EDGE or math.prod(shape) > MAX_VOXELS:
        raise InputError(
            f"{name} is {shape_text(shape)} voxels, past the limit of {MAX_EDGE} an edge and "
            f"{MAX_VOXELS:,} in all. Bin or crop it."
        )


@contextmanager
def _opened(path: Path) -> Iterator[BufferedIOBase]:
    with reading(path), path.open("rb") as raw:
        magic = raw.peek(3)[:3]
        try:
            if magic == _GZIP:
                yield gzip.GzipFile(fileobj=raw)
            else:
                yield bz2.BZ2File(raw) if magic == _BZIP2 else raw
        except (EOFError, zlib.error) as error:
            raise InputError(f"{path} is cut short or damaged. Copy it again.") from error


def _read_header(path: Path) -> np.recarray:
    """The header in the byte order that makes sense of it, whatever its machine stamp says."""
    with _opened(path) as stream:
        raw = stream.read(HEADER_BYTES)
    for order in "<>" if len(raw) == HEADER_BYTES else "":
        header = np.frombuffer(raw, HEADER_DTYPE.newbyteorder(order)).reshape(()).view(np.recarray)
        edges = (int(header.nx), int(header.ny), int(header.nz))
        if min(edges) > 0 and max(edges) < 2**16 and 0 <= header.mode <= 101:
            if header.mode not in _MODES:
                raise InputError(
                    f"{path} has MRC mode {header.mode}, which does not hold real densities. "
                    "Convert it to float32 (mode 2)."
                )
            return header
    raise InputError(
        f"{path} is not an MRC file with edges of at most {MAX_EDGE} voxels. Check the path, "
        "or convert it to MRC."
    )


def _placement(header: np.recarray) -> Placement:
    cells = zip(header.cella.item(), (header.mx, header.my, header.mz), strict=True)
    sizes = (float(cell) / int(count) if count > 0 else 0.0 for cell, count in cells)
    axis_map = (int(header.mapc), int(header.mapr), int(header.maps))
    sign = imod.origin_sign(header)
    return Placement(
        tuple(size if 0 < size < math.inf else 0.0 for size in sizes),
        tuple(sign * at if math.isfinite(at) and at else 0.0 for at in header.origin.item()),
        (int(header.nxstart), int(header.nystart), int(header.nzstart)),
        axis_map if sorted(axis_map) == [1, 2, 3] else (1, 2, 3),
    )


def header_bytes(
    shape: Sequence[int], dtype: np.dtype, placement: Placement, values: Moments, labels: list[str]
) -> bytes:
    """An MRC2014 header for a volume with no extended header."""
    header = np.zeros((), HEADER_DTYPE).view(np.recarray)
    header.nz, header.ny, header.nx = header.mz, header.my, header.mx = shape
    header.mode = mode_from_dtype(dtype)
    header.cella = tuple(np.multiply(placement.voxel_size, shape[::-1]))
    header.cellb = (90, 90, 90)
    header.origin = placement.origin
    header.nxstart, header.nystart, header.nzstart = placement.start
    header.mapc, header.mapr, header.maps = placement.axis_map
    header.dmin, header.dmax = values.low, values.high
    header.dmean, header.rms = values.mean, values.deviation
    header.ispg, header.nversion, header.map = 1, 20141, b"MAP "
    header.machst = machine_stamp_from_byte_order("=")
    header.nlabl = len(labels)
    header.label[: len(labels)] = [text.encode("ascii", "replace")[:80] for text in labels]
    return header.tobytes()


def byte_ranges(
    shape: Sequence[int], corner: Sequence[int], block: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """(file offset, values) for each run of `block` that is contiguous in the file."""
    _, rows, columns = shape
    for section, plane in enumerate(block, corner[0]):
        for row, run in enumerate([plane] if plane.shape[1] == columns else plane, corner[1]):
            voxel = (section * rows + row) * columns + corner[2]
            yield HEADER_BYTES + voxel * block.itemsize, np.ascontiguousarray(run)


def write_volume(
    path: Path, sections: Iterable[np.ndarray], placement: Placement, *labels: str
) -> None:
    """Write a float32 volume from one process, a section at a time."""
    values, shape = Moments(), [0, 0, 0]

    def ranges() -> Iterator[tuple[int, Bytes]]:
        nonlocal values, shape
        for index, section in enumerate(sections):
            values, shape = values + Moments.of(section), [index + 1, *section.shape]
            yield HEADER_BYTES + 4 * section.size * index, np.ascontiguousarray(section, "f4").data
        yield 0, header_bytes(shape, np.dtype("f4"), placement, values, list(labels))

    with Draft.begin(path) as draft:
        draft.write(ranges())
        draft.commit()
