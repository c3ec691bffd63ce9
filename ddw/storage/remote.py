"""S3 has no rename, so it is staged: work happens in a local folder, fetched and published."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

from ddw import heartbeat
from ddw.errors import InputError, StorageError, writing
from ddw.events import note, warn
from ddw.storage.atomic import Draft, check_space, make_folder
from ddw.storage.extras import require_extra
from ddw.storage.lease import leased

_ATTEMPTS = 25  # they take three to four minutes
_TAKEN = {HTTPStatus.PRECONDITION_FAILED, HTTPStatus.CONFLICT}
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
    info = _info(location)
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
            with suppress(InputError), _s3(self.url) as s3:
                keys = s3.ls(self.url, detail=False)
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
        if not self.url:
            return True
        with _s3(self.url) as s3:
            try:
                s3.pipe_file(self.url, b"", mode="create")
            except OSError as error:
                response = getattr(error.__cause__, "response", {})
                status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
                if status not in _TAKEN | {HTTPStatus.NOT_IMPLEMENTED}:
                    raise
                if status in _TAKEN or s3.exists(self.url):
                    return False
                s3.pipe_file(self.url, b"")  # this server has no conditional put
        return True

    def publish(self, keep_old: bool = False) -> None:
        """Copy this file to S3, where it appears whole or not at all."""
        if self.url:
            with _s3(self.url) as s3:
                if keep_old and s3.exists(self.url):
                    s3.cp_file(self.url, f"{self.url}~")
                s3.put_file(str(self.local), self.url, callback=_beats())

    def retrieve(self, fresh: bool = False) -> bool:
        """Have this file on the local side if it is on either; with `fresh`, S3's copy wins."""
        if self.url and (fresh or not self.local.exists()):
            with suppress(InputError):
                _download(self.url, _info(self.url), self.local, make_folder(self.local.parent))
        return self.local.exists()

    def head(self, count: int) -> bytes:
        """The first bytes of the copy on S3."""
        return _read(str(self), 0, count)

    def remove(self) -> None:
        if self.url:
            with _s3(self.url) as s3:
                s3.rm_file(self.url)
        with writing(self.local):
            self.local.unlink(missing_ok=True)


def _download(url: str, info: dict, path: Path, workspace: Path) -> None:
    check_space(workspace, info["size"], f"a copy of {url}")
    with Draft.begin(path, workspace) as draft:
        starts = range(0, info["size"], _CHUNK_BYTES)
        draft.write((start, _read(url, start, _CHUNK_BYTES)) for start in starts)
        if _info(url).get("ETag") != info.get("ETag"):
            raise StorageError(f"{url} changed while it was fetched. Run the command again.")
        if modified := info.get("LastModified"):  # so that every copy has the same fingerprint
            os.utime(draft.temporary, (modified.timestamp(),) * 2)
        draft.commit()


@contextmanager
def _s3(url: str) -> Iterator[Any]:
    """The file system. botocore repeats requests that may work later, with growing pauses."""
    require_extra("s3", url)
    import fsspec

    attempts = int(os.environ.get("AWS_MAX_ATTEMPTS", _ATTEMPTS))
    config = {"retries": {"mode": "standard", "total_max_attempts": attempts}}
    try:
        s3 = fsspec.filesystem("s3", use_listings_cache=False, config_kwargs=config)
        s3.retries = 2  # its own, around botocore's, are for downloads that break off
        s3.s3.meta.events.register("needs-retry.s3", _after_attempt, unique_id=__name__)
        yield s3
    except FileNotFoundError as error:
        raise InputError(f"{url} does not exist. Check the bucket and the key.") from error
    except Exception as error:  # s3fs and botocore share no base class
        refused = isinstance(error, PermissionError) or "Credential" in type(error).__name__
        fix = "your credentials" if refused else "AWS_ENDPOINT_URL, then run the command again"
        raise StorageError(f"S3 failed on {url}: {error}. Check {fix}.") from error


def _after_attempt(attempts: int, **_: Any) -> None:
    heartbeat.beat()
    if attempts == 3:
        warn("S3 is failing. ddw goes on trying for a few minutes.")


def _info(url: str) -> dict[str, Any]:
    with _s3(url) as s3:
        return dict(s3.info(url))


def _read(url: str, start: int, count: int) -> bytes:
    with _s3(url) as s3:
        return bytes(s3.cat_file(url, start=start, end=start + count))


def _beats() -> Any:
    from fsspec.callbacks import Callback

    return Callback(hooks={"pulse": lambda *_, **__: heartbeat.beat()})


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
