"""Packages that only some options need."""

from importlib.util import find_spec

from ddw.errors import SettingsError


def require_extra(name: str, user: str) -> None:
    """`name` is both the extra and its module. `user` is the file or option that needs it."""
    if find_spec(name) is None:
        raise SettingsError(f'{user} needs the {name} extra: run `pip install ".[{name}]"` in ddw.')
