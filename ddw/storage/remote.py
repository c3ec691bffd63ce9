"""S3 has no rename, so it is staged: work happens in a local folder, fetched and published."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from ddw import heartbeat
from ddw.errors import InputError, StorageError, writing
from ddw.events import note, warn
from ddw.storage.atomic import Draft, check_space, make_folder
from ddw.storage.extras import require_extra
from ddw.storage.lease import leased

T = TypeVar("T")

RETRY_SECONDS = 300.0
_CHUNK_BYTES = 32 * 2**20


def is_remote(location: str) -> bool:
    return location.startswith("s3://")


def absolute(location: str, base: Path = Path()) -> str:
    """A location that means the same from any working folder."""
    return location if is_remote(location) else str((base / location).absolute())


def fetched(location: str, staging: Path) -> Path:
    """A local path for an input.

    Each version of an object has its own folder, written once by one owner. No command removes
    it, so no reader can lose it.
    """
    if not is_remote(location):
        return Path(location)
    info = _retrying(location, lambda s3: s3.info(location))
    if info["type"] != "file":
        raise InputError(f"{location} is a folder. On S3, name each file.")
    folder = staging / "inputs" / _digest(f"{location} {info.get('ETag')} {info['size']}")
    path = folder / location.rpartition("/")[2]
    if not path.exists():
        with leased(folder / ".lease", location) as lease:
            if not path.exists():
                note(f"Fetching {location}")
                _download(location, info, path, lease.folder)
    return path


@dataclass(frozen=True)
class Destination:
    """A folder that is written to: local, or the local side of a folder on S3."""

    local: Path
    url: str | None = None

    @classmethod
    def at(cls, location: str, staging: Path) -> Self:
        if not is_remote(location):
            return cls(Path(location))
        url = location.rstrip("/")
        return cls(staging / "outputs" / _digest(url), url)

    def __truediv__(self, name: str) -> "Destination":
        return Destination(self.local / name, self.url and f"{self.url}/{name}")

    def __str__(self) -> str:
        return self.url or str(self.local)

    def names(self) -> set[str]:
        """What this folder holds, on either side."""
        names = {path.name for path in self.local.glob("*")}
        if self.url:
            with suppress(InputError):
                keys = _retrying(self.url, lambda s3: s3.ls(self.url, detail=False))
                names |= {key.rstrip("/").rpartition("/")[2] for key in keys}
        return names

    def check_writable(self, needed: float, purpose: str) -> None:
        check_space(self.local, needed, purpose)
        if self.url:
            probe = self / f".ddw-probe-{os.urandom(4).hex()}"
            probe.claim()
            probe.remove()

    def claim(self) -> bool:
        """Create this as an empty object on S3, unless another process has."""
        try:
            if self.url:
                _retrying(self.url, lambda s3: s3.pipe_file(self.url, b"", mode="create"))
        except FileExistsError:
            return False
        return True

    def publish(self, keep_old: bool = False) -> None:
        """Copy this file to S3, where it appears whole or not at all."""
        if self.url:
            if keep_old and _retrying(self.url, lambda s3: s3.exists(self.url)):
                _retrying(self.url, lambda s3: s3.cp_file(self.url, f"{self.url}~"))
            _retrying(
                self.url, lambda s3: s3.put_file(str(self.local), self.url, callback=_beats())
            )

    def retrieve(self, fresh: bool = False) -> bool:
        """Have this file on the local side if it is on either; with `fresh`, S3's copy wins."""
        if self.url and (fresh or not self.local.exists()):
            with suppress(InputError):
                info = _retrying(self.url, lambda s3: s3.info(self.url))
                _download(self.url, info, self.local, make_folder(self.local.parent))
        return self.local.exists()

    def head(self, count: int) -> bytes:
        """The first bytes of the copy on S3."""
        return bytes(_retrying(str(self), lambda s3: s3.cat_file(self.url, start=0, end=count)))

    def remove(self) -> None:
        if self.url:
            _retrying(self.url, lambda s3: s3.rm_file(self.url))
        with writing(self.local):
            self.local.unlink(missing_ok=True)


def _download(url: str, info: dict, path: Path, workspace: Path) -> None:
    def chunks() -> Iterator[tuple[int, bytes]]:
        for start in range(0, info["size"], _CHUNK_BYTES):
            yield start, chunk(start)

    def chunk(start: int) -> bytes:
        return bytes(
            _retrying(url, lambda s3: s3.cat_file(url, start=start, end=start + _CHUNK_BYTES))
        )

    check_space(workspace, info["size"], f"a copy of {url}")
    draft = Draft.begin(path, workspace)
    try:
        draft.write(chunks())
        if _retrying(url, lambda s3: s3.info(url)).get("ETag") != info.get("ETag"):
            raise StorageError(f"{url} changed while it was fetched. Run the command again.")
        if modified := info.get("LastModified"):  # so that every copy has the same fingerprint
            os.utime(draft.temporary, (modified.timestamp(),) * 2)
        draft.commit()
    finally:
        draft.discard()


def _retrying(url: str, request: Callable[[Any], T]) -> T:
    """Make a request, again and again while the server is failing."""
    s3, deadline, pause = _filesystem(url), time.monotonic() + RETRY_SECONDS, 0.5
    while True:
        try:
            return request(s3)
        except FileExistsError:
            raise
        except FileNotFoundError as error:
            raise InputError(f"{url} does not exist. Check the bucket and the key.") from error
        except Exception as error:
            if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
                raise StorageError(f"S3 refused {url}: {error}. Check your credentials.") from error
            if time.monotonic() > deadline:
                raise StorageError(
                    f"S3 kept failing on {url}: {error}. Check AWS_ENDPOINT_URL, then run again."
                ) from error
            warn(f"S3 failed on {url} ({error}); trying again.")
        heartbeat.beat()
        time.sleep(pause)
        pause = min(2 * pause, 20.0)


def _filesystem(url: str) -> Any:
    require_extra("s3", url)
    import fsspec

    return fsspec.filesystem("s3", use_listings_cache=False)


def _beats() -> Any:
    from fsspec.callbacks import Callback

    return Callback(hooks={"pulse": lambda *_, **__: heartbeat.beat()})


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
