"""Make the calls of an optimized model take turns, across threads and CUDA streams.

They share a CUDA graph's buffers, a cache's hooks and the guard's snapshot. A GPU would run them
one after another anyway, and the lock is held only while a call's work is being queued.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class _ThisThread(threading.local):
    def __init__(self) -> None:
        # Not a default on the class, for which Dynamo's guard would miss a thread's own value.
        self.lock: CallLock | None = None


this_thread = _ThisThread()


class CallLock:
    """Re-entrant. One is shared by all the targets of a stack."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._last_streams: dict[torch.device, torch.cuda.Stream] = {}

    @contextmanager
    def held(self, device: torch.device) -> Iterator[None]:
        outer = this_thread.lock
        with self._condition:
            if outer is not self:
                self._follow_last_stream(device)
            this_thread.lock = self
            try:
                yield
            finally:
                this_thread.lock = outer

    def sleep(self, seconds: float) -> None:
        """Other threads' calls run meanwhile."""
        self._condition.wait(seconds)
        for device in self._last_streams:
            self._follow_last_stream(device)

    def _follow_last_stream(self, device: torch.device) -> None:
        # A capture, which is the user's own here, may not wait for work outside it.
        if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            return
        stream = torch.cuda.current_stream(device)
        if (last := self._last_streams.get(device, stream)) != stream:
            stream.wait_stream(last)
        self._last_streams[device] = stream


def let_other_threads_call(seconds: float) -> None:
    """Sleep, without the lock of the call that this thread is in."""
    (this_thread.lock.sleep if this_thread.lock else time.sleep)(seconds)
