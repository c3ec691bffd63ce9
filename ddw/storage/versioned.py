"""The one reader and writer of the JSON files that ddw stores."""

import json
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict

from ddw.errors import InputError, reading
from ddw.storage.atomic import make_folder, write_file
from ddw.storage.migrations import FORMATS, NewerFile


class DamagedFile(InputError):
    """A stored file cannot be made sense of."""


class Stored(BaseModel):
    """Part of a stored file. A field's alias is its name in the file."""

    model_config = ConfigDict(
        frozen=True, validate_by_name=True, serialize_by_alias=True, allow_inf_nan=False
    )


class Record(Stored):
    """A JSON file. `format_key` names its format in migrations.py."""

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
            return cls.model_validate(FORMATS[cls.format_key].upgraded(json.loads(content), path))
        except NewerFile:
            raise
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise DamagedFile(f"{path} is damaged, or is not ddw's. {cls.remedy}") from error

    def write(self, path: Path) -> None:
        make_folder(path.parent)
        write_file(path, json.dumps(FORMATS[self.format_key].stamped(self.model_dump())).encode())
