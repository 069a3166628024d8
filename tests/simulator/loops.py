"""Fake time: one queue of events for the whole world, and an asyncio loop for each daemon that runs from that queue."""

import asyncio
import heapq
import itertools
import time
from asyncio import _set_running_loop
from collections import deque


class Timeline:
    """The simulated clock, and the queue of callbacks that are scheduled on it."""

    def __init__(self):
        self.now = 0.0
        self.ready = deque()  # The callbacks that are due now, each with its arguments. Half of all need no heap.
        self.running_loop = None  # As asyncio knows it. Changing that takes a system call, so it is changed late.
        self._events, self._order = [], itertools.count()

    def after(self, delay_s, callback, *arguments):
        if delay_s > 0:
            heapq.heappush(self._events, (self.now + delay_s, next(self._order), callback, arguments))
        else:
            self.ready.append((callback, arguments))

    def run(self, seconds, until=None):
        """Run for `seconds`, or until `until()` is true, and return whether it is. It is checked every 10 ms."""
        try:
            return self._run(seconds, until)
        finally:
            _set_running_loop(None)
            self.running_loop = None

    def _run(self, seconds, until):
        end, events, ready, pop = self.now + seconds, self._events, self.ready, heapq.heappop
        while self.now < end:
            if until and until():
                return True
            stop = min(end, self.now + 0.01) if until else end
            while True:
                if ready:
                    callback, arguments = ready.popleft()
                elif events and events[0][0] <= stop:
                    self.now, _, callback, arguments = pop(events)
                else:
                    break
                callback(*arguments)
            self.now = stop
        return bool(until and until())


class _Handle:
    """A scheduled callback that can be cancelled."""

    __slots__ = ("arguments", "callback", "context")

    def __init__(self, callback, arguments, context):
        self.callback, self.arguments, self.context = callback, arguments, context

    def cancel(self):
        self.callback = None


class Loop(asyncio.AbstractEventLoop):
    """One daemon's event loop. Its clock has an offset of its own, and it can be frozen like a stopped process."""

    def __init__(self, timeline, offset_s):
        self._timeline, self._offset_s = timeline, offset_s
        self._backlog = None
        self._tasks = {}
        self.errors = []
        self.cpu_s = None  # Once this is set to 0, the real CPU time of the callbacks is added up in it.
        self.longest_s = 0.0  # Of those callbacks.

    def time(self):
        return self._timeline.now + self._offset_s

    def call_later(self, delay, callback, *arguments, context=None):
        handle = _Handle(callback, arguments, context)
        # A real timer is always a little late, and code that polls until a deadline relies on that.
        self._timeline.after(delay + 1e-6 * (delay > 0), self._run, handle)
        return handle

    def call_at(self, when, callback, *arguments, context=None):
        return self.call_later(when - self.time(), callback, *arguments, context=context)

    def call_soon(self, callback, *arguments, context=None):
        handle = _Handle(callback, arguments, context)
        self._timeline.ready.append((self._run, (handle,)))
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        task = asyncio.Task(coroutine, loop=self, **options)
        self._tasks[task] = None
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task):
        del self._tasks[task]
        if not task.cancelled() and task.exception():
            raise task.exception()

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        self.errors.append(context)

    def _run(self, handle):
        if self._backlog is not None:
            self._backlog.append(handle)
        elif handle.callback is not None:
            if self._timeline.running_loop is not self:
                self._timeline.running_loop = self
                _set_running_loop(self)
            began = None if self.cpu_s is None else time.process_time()
            if handle.context is None:  # Only tasks set variables, and each has a context of its own.
                handle.callback(*handle.arguments)
            else:
                handle.context.run(handle.callback, *handle.arguments)
            if began is not None:
                spent_s = time.process_time() - began
                self.cpu_s, self.longest_s = self.cpu_s + spent_s, max(self.longest_s, spent_s)

    @property
    def frozen(self):
        return self._backlog is not None

    def freeze(self):
        self._backlog = self._backlog or []

    def thaw(self):
        backlog, self._backlog = self._backlog or [], None
        for handle in backlog:
            self._timeline.after(0, self._run, handle)

    def cancel_all(self):
        self.thaw()
        for task in list(self._tasks):
            task.cancel()
        return bool(self._tasks)
