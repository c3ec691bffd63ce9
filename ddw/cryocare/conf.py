"""cryoCARE's JSON files, as RELION, the pipeliner and Scipion write them."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ddw.errors import SettingsError
from ddw.events import note
from ddw.formats.text import read_text
from ddw.settings.values import GpuIds, LocalPath


def _volumes(value: Any) -> Any:
    """Scipion gives one path for itself, and may end it with its format."""
    paths = [value] if isinstance(value, str) else value
    if not isinstance(paths, list):
        return paths
    return [path.removesuffix(":mrc") if isinstance(path, str) else path for path in paths]


Volumes = Annotated[list[LocalPath], Field(min_length=1), BeforeValidator(_volumes)]


class Conf(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())

    path: LocalPath
    overwrite: bool = False  # RELION writes "True"

    @classmethod
    def read(cls, file: Path) -> Self:
        """Says which of the file's keys have no effect."""
        try:
            document = json.loads(read_text(file))
        except (ValueError, RecursionError) as error:
            raise SettingsError(f"{file} is not a JSON file ({error}). Check --conf.") from None
        if not isinstance(document, dict):
            raise SettingsError(f"{file} must hold one JSON object, with cryoCARE's keys.")
        try:
            conf = cls.model_validate({k: v for k, v in document.items() if v is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            cause = problem["msg"].removeprefix("Value error, ").lower()
            raise SettingsError(f"{file}: mend the key `{problem['loc'][0]}` ({cause}).") from None
        if ignored := [key for key in document if key not in cls.model_fields]:
            note(
                f"This is ddw, in the place of cryoCARE. It ignores these keys of {file}: "
                f"{', '.join(ignored)}. Its own options are set with `ddw cryocare-executables`."
            )
        return conf


class HalvesConf(Conf):
    even: Volumes
    odd: Volumes

    def pairs(self) -> list[tuple[str, str]]:
        if len(self.even) != len(self.odd):
            raise SettingsError(
                f"`even` names {len(self.even)} file(s) and `odd` {len(self.odd)}. Give both "
                "halves of each tomogram."
            )
        even, odd = ([str(Path(one).absolute()) for one in half] for half in (self.even, self.odd))
        return list(dict.fromkeys(zip(even, odd, strict=True)))


class TrainConf(Conf):
    train_data: LocalPath
    model_name: str = Field(pattern=r"^[^/\x00]{1,200}$")
    gpu_id: GpuIds = Field(default_factory=list)


class PredictConf(HalvesConf):
    output: LocalPath
    gpu_id: GpuIds = Field(default_factory=list)
