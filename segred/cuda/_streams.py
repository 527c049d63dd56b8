"""Orders the work of different streams by events, so that the host never waits."""

import weakref
from typing import Any, NamedTuple

from segred.cuda._device import Device, checked
from segred.cuda._numba import driver


class _Making(NamedTuple):
    stream: int
    done: Any  # an event


# By address: arrays of PyTorch or CuPy that a `Segments` or a matrix keeps. Those libraries' arrays name no stream.
published: dict[int, _Making] = {}


def is_capturing(stream: int) -> bool:
    """The default stream never is."""
    return bool(stream and checked(driver.cuStreamIsCapturing(stream)))


def _recorded_event(stream: int) -> Any:
    event = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    checked(driver.cuEventRecord(event, stream))
    return event


def order(earlier: int, later: int) -> None:
    """Make one stream wait for what another has queued so far."""
    event = _recorded_event(earlier)
    try:
        checked(driver.cuStreamWaitEvent(later, event, 0))
    finally:
        driver.cuEventDestroy(event)


def publish(address: int, owner: Any, stream: int, device: Device) -> None:
    if address and address not in published:
        published[address] = _Making(stream, _recorded_event(stream))
        weakref.finalize(owner, _withdraw, address, device).atexit = False


def _withdraw(address: int, device: Device) -> None:
    if (making := published.pop(address, None)) and device.is_open:
        driver.cuEventDestroy(making.done)


def await_published(address: int, stream: int) -> None:
    # A graph cannot wait for work outside it, which must have ended before it is captured.
    if (making := published.get(address)) and making.stream != stream and not is_capturing(stream):
        checked(driver.cuStreamWaitEvent(stream, making.done, 0))
