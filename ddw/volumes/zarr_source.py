"""OME-Zarr as input: the finest level of an image in Zarr 2 or 3, or a plain Zarr array."""

import hashlib
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from ddw import heartbeat
from ddw.errors import InputError, reading
from ddw.events import warn
from ddw.formats.mrc import MAX_EDGE, Placement, check_shape
from ddw.formatting import shape_text
from ddw.storage.extras import require_extra

LABELS_KEY = "ddw"  # of the group's attributes

_UNITS = {  # in Å, by OME-Zarr's names and by those that writers use instead
    1e-2: ("picometer", "pm"),
    1.0: ("angstrom", "ångström", "a", "å"),
    1e1: ("nanometer", "nm"),
    1e4: ("micrometer", "micron", "um", "μm"),
    1e7: ("millimeter", "mm"),
    1e8: ("centimeter", "cm"),
    1e10: ("meter", "m"),
}
_METADATA = (".zarray", ".zattrs", ".zgroup", "zarr.json")


@dataclass(frozen=True)
class ZarrSource:
    path: Path
    level: str  # the array's place in `path`
    placement: Placement
    labels: tuple[str, ...]
    array: Any = field(compare=False, repr=False)

    @classmethod
    def open(cls, path: Path) -> Self:
        require_extra("zarr", str(path))
        import zarr

        warnings.filterwarnings("ignore", module=r"zarr\.")  # a fault gets our own message
        with reading(path):
            if not set(os.listdir(path)) & set(_METADATA):
                raise InputError(f"{path} holds no Zarr metadata. Copy it again, with .z* files.")
        with _decoding(path):
            node: Any = zarr.open(str(path.absolute()), mode="r")
            attributes, level, placement = dict(node.attrs), "", Placement()
            if not hasattr(node, "shape"):
                images = attributes.get("ome", attributes).get("multiscales")
                if not images:
                    raise InputError(f"{path} holds no OME-Zarr image. Give the image's folder.")
                level, placement = images[0]["datasets"][0]["path"], _placement(images[0], path)
                node = node[level]
                if not hasattr(node, "shape"):
                    raise InputError(f"{path / level} is damaged: it is no array. Copy it again.")
            labels = tuple(map(str, attributes.get(LABELS_KEY, {}).get("labels", ())))
        source = cls(path, level, placement, labels, node)
        source._check()
        return source

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[-3:])

    @property
    def voxel_size(self) -> float:
        return self.placement.voxel_size[0]

    @property
    def compressed(self) -> bool:
        return True

    def read(self, box: Sequence[range] = ()) -> np.ndarray:
        parts = (slice(span.start, span.stop, span.step) for span in box)
        with _decoding(self.path):
            values = self.array[*[0] * (self.array.ndim - 3), *parts, ...]
        block = np.ascontiguousarray(values, np.float32)
        heartbeat.beat()
        if not all(np.isfinite(section).all() for section in block):
            raise InputError(
                f"{self.path} holds NaN or infinite voxels, or lacks chunks. Copy or reconstruct "
                "it again."
            )
        return block

    def fingerprint(self) -> str:
        """A hash of the size and date of each chunk."""
        digest = hashlib.sha256(repr((self.shape, self.placement)).encode())
        with reading(self.path):
            for chunk in self._chunks():
                status = chunk.stat()
                name = chunk.relative_to(self.path)
                digest.update(f"{name} {status.st_size} {status.st_mtime_ns}\n".encode())
                heartbeat.beat()
        return digest.hexdigest()[:16]

    def _chunks(self) -> list[Path]:
        return sorted(
            Path(folder, name)
            for folder, _, names in os.walk(self.path / self.level, followlinks=True)
            for name in names
            if name[0].isdigit() or name.startswith("c.")
        )

    def _check(self) -> None:
        array, size = self.array, shape_text(self.array.shape)
        if array.ndim < 3 or math.prod(array.shape[:-3]) != 1 or not min(self.shape):
            raise InputError(
                f"{self.path} is {size}, which is not one volume. Save each half by itself, with "
                "one channel and one time point."
            )
        if array.dtype.kind not in "biuf":
            raise InputError(f"{self.path} holds {array.dtype}, not densities. Save it as float32.")
        check_shape(self.path, self.shape)
        self._check_chunks()

    def _check_chunks(self) -> None:
        array, chunks = self.array, self._chunks()
        shards = getattr(array, "shards", None)  # their index has a checksum
        if not all(0 < edge <= MAX_EDGE for edge in (*array.chunks, *(shards or ()))):
            raise InputError(
                f"{self.path} is damaged: its chunks are {shape_text(array.chunks)}. Copy it again."
            )
        codecs = array.compressors if hasattr(array, "compressors") else [array.compressor]
        if not shards and codecs and type(codecs[-1]).__name__.startswith("Blosc"):
            for chunk in chunks:
                _check_blosc(chunk, math.prod(array.chunks))
        edges = zip(array.shape, shards or array.chunks, strict=True)
        expected = math.prod(math.ceil(length / edge) for length, edge in edges)
        if (held := len(chunks)) < expected:
            warn(
                f"{self.path} has only {held} of its {expected} chunks, and the others are read "
                "as blank. If they are not blank, copy it again."
            )


def _check_blosc(chunk: Path, voxels: int) -> None:
    """Blosc trusts the length in its header, and so would read past the end of the file."""
    with reading(chunk), chunk.open("rb") as stream:
        header, size = stream.read(16), stream.seek(0, os.SEEK_END)
    unpacked, packed = (int.from_bytes(header[at : at + 4], "little") for at in (4, 12))
    if size < max(16, packed) or unpacked > 8 * voxels:
        raise InputError(f"{chunk} is damaged or cut short. Copy the volume again.")
    heartbeat.beat()


@np.errstate(all="ignore")  # what is not finite is refused or dropped below
def _placement(image: Mapping[str, Any], path: Path) -> Placement:
    """Before OME-Zarr 0.4, axes have no units and levels have no scale."""
    listed, steps = _axes_and_steps(image)
    axes = [{"name": a} if isinstance(a, str) else a for a in listed][-3:]
    names = [axis["name"].lower() for axis in axes]
    if {"c", "t"} & set(names):
        raise InputError(f"{path} has the axes {', '.join(names)}, so it is not a volume.")
    names = names if sorted(names) == ["x", "y", "z"] else ["z", "y", "x"]
    scale, shift = np.ones(3), np.zeros(3)
    for step in (inner for outer in steps for inner in outer.get("transformations", [outer])):
        if step["type"] == "scale":
            scale, shift = scale * step["scale"][-3:], shift * step["scale"][-3:]
        elif step["type"] == "translation":
            shift = shift + step["translation"][-3:]
    units = np.array([_angstroms(str(axis.get("unit"))) for axis in axes])
    origin = shift * units
    if not np.isfinite(origin).all():
        raise InputError(f"{path} is damaged: its position is not a number. Copy it again.")
    order = [names.index(name) for name in "xyz"]
    return Placement(
        tuple(size if 0 < size < math.inf else 0.0 for size in (scale * units)[order].tolist()),
        tuple(origin[order].tolist()),
        axis_map=tuple("xyz".index(name) + 1 for name in names[::-1]),
    )


def _axes_and_steps(image: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """From 0.6, the axes are those of the coordinate system that the level's step leads to."""
    own = image["datasets"][0].get("coordinateTransformations") or []
    if not (systems := image.get("coordinateSystems")):
        return image.get("axes", "zyx"), own + (image.get("coordinateTransformations") or [])
    target = own[-1].get("output") if own else None
    name = target.get("name") if isinstance(target, dict) else target
    return next((one for one in systems if one["name"] == name), systems[0])["axes"], own


def _angstroms(unit: str) -> float:
    """0 for a unit that is not known."""
    word = unit.strip().casefold().replace("metre", "meter").removesuffix("s")
    return next((size for size, names in _UNITS.items() if word in names), 0.0)


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    with reading(path):
        try:
            yield
        except (InputError, PermissionError, MemoryError):
            raise
        except Exception as error:  # zarr and its codecs name no error types
            raise InputError(
                f"{path} is damaged, or is a kind of Zarr that the installed zarr cannot read "
                f"({type(error).__name__}: {error}). Copy it again, or upgrade zarr."
            ) from error
