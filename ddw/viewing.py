"""`ddw view`: the checks that must come before Qt starts, and then the plugin's window."""

import os
import shlex
import sys

from ddw.errors import SettingsError
from ddw.settings.workflows import ViewSettings


def view(settings: ViewSettings) -> None:
    try:
        from ddw.napari_plugin.window import show
    except ImportError as error:  # of napari, of Qt, or of a system library that Qt needs
        install = f"{shlex.quote(sys.executable)} -m pip install napari PySide6-Essentials"
        raise SettingsError(
            f"`ddw view` needs the extra ddw[napari] ({error}). To install it, run:\n{install}"
        ) from None
    if not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):  # or Qt would abort
        raise SettingsError(
            "`ddw view` needs a display. On a cluster, use its remote desktop, or log in with "
            "`ssh -Y`. The project's report.html opens in any browser."
        )
    show(settings.path)
