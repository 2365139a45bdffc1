"""The counts of the emulator that this process has loaded. tests/emu/emu.h says what each means.

with emulator.counting() as counts:
    graph.replay()
assert counts.host_waits == 0 and counts.graph_launches == 1
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import os
import threading
from pathlib import Path


class DriverCounts(ctypes.Structure):
    """emu_driver_counts."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            *("allocations", "device_syncs", "own_host_waits", "pageable_copies", "overlaps"),
            *("urgent_launches", "live_objects", "device_bytes", "host_waits", "graph_launches"),
        )
    ]


class KernelCounts(ctypes.Structure):
    """emu_kernel_counts."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            *("launches", "mmas", "ldmatrices", "global_bytes_read", "global_bytes_written"),
            *("ldmatrix_conflicts", "cp_async_conflicts", "plain_conflicts"),
        )
    ]


class _Interface(ctypes.Structure):
    """The beginning of emu_interface."""

    _fields_ = [
        ("start_counting", ctypes.c_void_p),
        ("kernel_counts", ctypes.CFUNCTYPE(KernelCounts, ctypes.c_char_p)),
        ("driver_counts", ctypes.CFUNCTYPE(DriverCounts)),
    ]


_uncounted = collections.Counter()  # host waits, by thread


@functools.cache
def _interface():
    return _Interface.in_dll(ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD), "emu_interface_table")


def kernel_counts(prefix):
    return _interface().kernel_counts(prefix.encode())


def driver_counts():
    counts = _interface().driver_counts()
    counts.host_waits -= sum(_uncounted.values())
    counts.own_host_waits -= _uncounted[threading.current_thread()]
    return counts


@contextlib.contextmanager
def counting():
    """Yields a DriverCounts, which at the end is set to how much each count has grown."""
    before, growth = driver_counts(), DriverCounts()
    yield growth
    after = driver_counts()
    for name, _ in DriverCounts._fields_:
        setattr(growth, name, getattr(after, name) - getattr(before, name))


@contextlib.contextmanager
def uncounted_waits():
    """Leaves out of the counts the host waits that this thread makes meanwhile."""
    with counting() as counts:
        yield
    _uncounted[threading.current_thread()] += counts.own_host_waits


@contextlib.contextmanager
def tracing(pid):
    """Yields lists that at the end hold the bytes of each "upload", "download" and "copy" that a
    process has enqueued, and an entry for each "wait". Polls with no copy between are one wait."""
    path, events = Path(os.environ["EMU_TRACE"], str(pid)), collections.defaultdict(list)
    path.touch()
    try:
        yield events
        lines = [line.split() for line in path.read_text().splitlines()]
    finally:
        path.unlink()
    without_pings = (line for line in lines if line[1] != "4")
    for kind, run in itertools.groupby(without_pings, lambda line: line[0]):
        events[kind] += [0] if kind == "wait" else [int(size) for _, size in run]
