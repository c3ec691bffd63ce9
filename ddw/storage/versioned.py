"""The one reader of the files that ddw stores. Each names the version of its format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from ddw.errors import InputError, reading
from ddw.storage.atomic import make_folder, write_file


class DamagedFile(InputError):
    """A stored file cannot be made sense of."""


class NewerFile(InputError):
    """A stored file has a format that this release does not know."""


def require_known_version(
    document: Mapping[str, Any], key: str, newest: int, source: Path | str
) -> None:
    """Raises KeyError or TypeError if the document names no version."""
    if document[key] > newest:
        raise NewerFile(f"{source} was written by a newer ddw. Upgrade ddw.")


class Stored(BaseModel):
    """Part of a stored file. A field's alias is its name in the file."""

    model_config = ConfigDict(
        frozen=True, validate_by_name=True, serialize_by_alias=True, allow_inf_nan=False
    )


class Record(Stored):
    """A JSON file. The field `format_key` holds its version, and defaults to the newest."""

    format_key: ClassVar[str]
    remedy: ClassVar[str]  # what the user can do about a damaged file
    max_bytes: ClassVar[int] = 2**24

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None if there is no such file."""
        with reading(path):
            if not path.exists():
                return None
            with path.open("rb") as stream:
                content = stream.read(cls.max_bytes + 1)
        try:
            if len(content) > cls.max_bytes:
                raise ValueError("larger than any that ddw writes")
            document = json.loads(content)
            newest = cls.model_fields[cls.format_key].default
            require_known_version(document, cls.format_key, newest, path)
            return cls.model_validate(document)
        except NewerFile:
            raise
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise DamagedFile(f"{path} is damaged, or is not ddw's. {cls.remedy}") from error

    def write(self, path: Path) -> None:
        make_folder(path.parent)
        write_file(path, json.dumps(self.model_dump()).encode())
