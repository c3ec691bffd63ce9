"""NumPy arrays and tensors in place of files.

Other processes, a resumed run and a later report all open a tomogram again by its name. So a
command's array is saved, under a name made from its values, and is then a file like any other.
"""

import hashlib
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from ddw.errors import InputError
from ddw.formats.mrc import MrcFile, Placement, check_shape, write_volume
from ddw.settings.config import checked
from ddw.settings.groups import Settings
from ddw.storage.atomic import check_space, make_folder

VOLUME_OPTIONS = ("even", "odd", "tomo0_files", "tomo1_files", "mask_files")


@dataclass(frozen=True, eq=False)
class ArraySource:
    """A `VoxelSource` for this process alone. `path` is the name of the argument."""

    array: Any
    path: Path
    placement = Placement()
    labels = ()
    voxel_size = 0.0
    compressed = False

    @classmethod
    def of(cls, array: Any, name: str) -> Self:
        if not _is_array(array):
            raise InputError(f"{name} is a {type(array).__name__}. Give an array or a tensor.")
        shape = tuple(array.shape)
        if len(shape) != 3 or not min(shape) or "complex" in str(array.dtype):
            raise InputError(
                f"{name} is an array of {array.dtype} with shape {shape}. Give real numbers with "
                "the three axes z, y and x, and a list for several such arrays."
            )
        check_shape(name, shape)
        if not all(np.isfinite(section).all() for section in _sections(array)):
            raise InputError(f"{name} holds NaN or infinite voxels. Replace them with its mean.")
        return cls(array, Path(name))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    def read(self, box: Sequence[range] = ()) -> np.ndarray:
        return _on_host(self.array[tuple(slice(span.start, span.stop, span.step) for span in box)])

    def fingerprint(self) -> str:
        return str(self.path)


@contextmanager
def arrays_as_files(kind: type[Settings], options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The options with a file for each array. Only a project keeps them after the block."""
    given = [options.get(name) for name in VOLUME_OPTIONS]
    items = [item for one in given for item in (one if isinstance(one, list | tuple) else [one])]
    if not any(map(_is_array, items)):
        yield options
        return
    settings = checked(kind, _replaced(options, lambda *_: "array.mrc"))
    size = getattr(settings, "voxel_size_angstrom", None) or 0.0
    with ExitStack() as stack:
        if project := getattr(settings, "project", None):
            folder = project.arrays.absolute()
        else:
            scratch = getattr(settings, "scratch_dir", None)
            parent = scratch and make_folder(Path(scratch).absolute())
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory("-ddw", dir=parent)))
        yield _replaced(options, lambda *one: str(_saved(ArraySource.of(*one), size, folder)))


def _replaced(options: dict[str, Any], file_of: Callable[[Any, str], str]) -> dict[str, Any]:
    def replaced(value: Any, name: str) -> Any:
        if isinstance(value, list | tuple):
            return [replaced(item, f"{name}[{index}]") for index, item in enumerate(value)]
        return file_of(value, name) if _is_array(value) else value

    return options | {
        name: replaced(options[name], name) for name in VOLUME_OPTIONS if name in options
    }


def _is_array(value: Any) -> bool:
    """An array of paths is not one."""
    dtype = getattr(value, "dtype", None)
    return dtype is not None and hasattr(value, "shape") and getattr(dtype, "kind", "f") in "biufc"


def _saved(source: ArraySource, voxel_size: float, folder: Path) -> Path:
    digest = hashlib.sha256(repr(source.shape).encode())
    for section in _sections(source.array):
        digest.update(section.data)
    path = folder / f"array_{digest.hexdigest()[:12]}.mrc"
    with suppress(InputError):
        if math.isclose(MrcFile.open(path).voxel_size, voxel_size, rel_tol=1e-6):
            return path
    check_space(folder, 4 * math.prod(source.shape), f"a copy of {source.path}")
    write_volume(path, _sections(source.array), Placement((voxel_size,) * 3))
    return path


def _sections(array: Any) -> Iterator[np.ndarray]:
    """One at a time, since the array may be on a GPU, or be mapped from a disk."""
    return (_on_host(array[index]) for index in range(array.shape[0]))


def _on_host(array: Any) -> np.ndarray:
    """A new float32 array."""
    if hasattr(array, "detach"):
        array = array.detach().float().cpu().numpy()
    return np.array(array, np.float32, order="C")
