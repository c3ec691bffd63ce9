"""What a launcher hands to each rank."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ddw.errors import DdwError
from ddw.events import Listener
from ddw.settings.groups import Devices


@dataclass(frozen=True)
class Job:
    stage: str  # "module:function", called as function(settings, world)
    settings: Devices
    listener: Callable[[bool], Listener]  # makes a rank's listener; the flag says: be silent
    show_error: Callable[[DdwError], None]
    computes: bool = True  # False: --gpu only counts the ranks, which stay on the CPU
    exclusive: bool = False  # no two ranks may share a GPU
    again: str = "Run the command again to go on."  # what a stopped job tells its user
    started: float = field(default_factory=time.time)
