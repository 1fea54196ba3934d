"""The current device, and the record of each time that the host would have waited for it."""

import threading
from types import MappingProxyType


class Current(threading.local):
    device = 0


current = Current()
waits = []  # The bytes that each one copied to the host.


class Device:
    attributes = MappingProxyType({"MultiProcessorCount": 4})

    def __init__(self, device=None):
        self.id = current.device if device is None else device

    def __enter__(self):
        self._previous, current.device = current.device, self.id
        return self

    def __exit__(self, *error):
        current.device = self._previous
