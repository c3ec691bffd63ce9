import threading
from types import SimpleNamespace

from ddw.distributed import memory


def test_a_large_process_gives_freed_memory_back_while_its_own_thread_is_busy(monkeypatch):
    trimmed, before = threading.Event(), set(threading.enumerate())
    library = SimpleNamespace(malloc_trim=lambda _: trimmed.set())
    monkeypatch.setattr(memory.ctypes, "CDLL", lambda _: library)
    monkeypatch.setattr(memory, "_LARGE_PROCESS_BYTES", 0)
    with memory.freed_memory_limited():
        (watcher,) = set(threading.enumerate()) - before
        assert trimmed.wait(30)
    watcher.join(30)
    assert not watcher.is_alive()
