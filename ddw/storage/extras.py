"""Packages that only some kinds of file need."""

import shlex
import sys
from importlib.util import find_spec

from ddw.errors import SettingsError

_PACKAGES = {"zarr": "zarr", "s3": "s3fs"}


def require_extra(name: str, user: str) -> None:
    """`user` is the file or option that needs it. The advice works in any folder and shell."""
    if find_spec(_PACKAGES[name]) is None:
        command = shlex.join([sys.executable, "-m", "pip", "install", _PACKAGES[name]])
        raise SettingsError(f"{user} needs the {name} extra. To install it, run:\n{command}")
