"""The file of a general model: safetensors in 16 bits, with a note of how it was trained."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ddw.errors import InputError, reading
from ddw.storage.atomic import write_file
from ddw.storage.migrations import WEIGHTS


@dataclass(frozen=True)
class Weights:
    network: dict[str, Any]  # the arguments of its WhitenedNet
    runs: list[dict[str, Any]]  # the options of each training run, in order
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with reading(path), safe_open(path, "pt") as file:
                facts = WEIGHTS.upgraded(json.loads(file.metadata()["ddw"]), path)
                tensors = {name: file.get_tensor(name).float() for name in file.keys()}  # noqa: SIM118
            return cls(facts["network"], facts["runs"], tensors)
        except (SafetensorError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged, or holds no model of ddw's.") from error

    def write(self, path: Path) -> None:
        facts = json.dumps(WEIGHTS.stamped({"network": self.network, "runs": self.runs}))
        tensors = {name: one.half().cpu().contiguous() for name, one in self.tensors.items()}
        write_file(path, save(tensors, {"ddw": facts}))
