"""Registers the routed kernels with PyTorch's dispatcher, and takes them out again."""

import collections
import contextlib
import threading
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from segred.torch._aten import embeddings, fallbacks, histograms, resampling, sampling, scatters, sums  # noqa: F401
from segred.torch._aten.routes import ROUTES, Declined, Kernel
from segred.torch._internals import hidden_from_dynamo, unregister

_KEYS = {"cpu": "CPU", "cuda": "CUDA"}

_enabled: dict[str, contextlib.ExitStack] = {}  # by the kind of device: what undoes it
_lock = threading.Lock()
# Another thread may have looked a kernel up, and be waiting for the GIL, when the dispatcher lets go of it.
_retired: collections.deque[list[object]] = collections.deque(maxlen=1024)


def enable(devices: str | Iterable[str] = ("cpu", "cuda")) -> contextlib.AbstractContextManager[Any]:
    """Send PyTorch's scatters, and its other operators that add with atomics, to segred's ordered kernels.

    This holds from now on, for tensors on these kinds of device and no others, on every thread and whatever
    `deterministic_mode` or the environment says. In a ``with`` statement, the end of the block restores what held
    before. Results, dtypes, strides and errors stay PyTorch's, up to rounding.

    >>> import torch, segred.torch
    >>> with segred.torch.enable():  # a running float32 total would stop at 2**24
    ...     torch.tensor([2.0**24]).index_add_(0, torch.zeros(1023, dtype=int), torch.ones(1023)).item() - 2**24
    768.0
    """
    kinds = list(devices) if isinstance(devices, Iterable) and not isinstance(devices, str) else [devices]
    kinds = [each.type if isinstance(each, torch.device) and each.index is None else each for each in kinds]
    if not all(isinstance(each, str) and each in _KEYS for each in kinds):
        raise ValueError(f"devices must be 'cpu', 'cuda' or a sequence of those, not {devices!r}")
    return _Restoring(_enable_only(kinds))


def disable() -> None:
    """Give every operator back to PyTorch's own kernel."""
    _enable_only([])


class _Restoring(contextlib.AbstractContextManager[None]):
    def __init__(self, earlier: list[str]) -> None:
        self._earlier = earlier

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _enable_only(self._earlier)

    def __repr__(self) -> str:  # a notebook shows it
        return f"<segred.torch is enabled for {', '.join(_enabled) or 'no device'}>"


def _enable_only(kinds: list[Any]) -> list[str]:
    """Return the kinds of device that were enabled."""
    with _lock:
        earlier = list(_enabled)
        for kind, key in _KEYS.items():
            if kind in earlier and kind not in kinds:
                _enabled.pop(kind).close()
            elif kind in kinds and kind not in earlier and (kind == "cpu" or torch.cuda.device_count()):
                _enabled[kind] = _registered(key)
        return earlier


def _registered(key: str) -> contextlib.ExitStack:
    fallbacks.torchvisions_roi_align()
    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        if key == "CUDA":
            fallbacks.bypass(undo)
        libraries = {each: torch.library.Library(each, "IMPL") for each in ("aten", "torchvision")}
        for library in libraries.values():
            undo.callback(unregister, library)
        routed = []
        for name, kernel in ROUTES.items():
            name = name if "::" in name else f"aten::{name}"
            try:
                own = torch.library.get_kernel(name, key)
            except RuntimeError:  # there is no such operator here, or none for this device
                continue
            libraries[name.partition("::")[0]].impl(name, _or_pytorchs(kernel, own, key), key, allow_override=True)
            routed.append(torch.library.get_kernel(name, key))
        undo.callback(_retired.append, routed)
        return undo.pop_all()


def _or_pytorchs(kernel: Kernel, own: Any, key: str) -> Kernel:
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))

    @hidden_from_dynamo
    def routed(*args: Any, **kwargs: Any) -> Any:
        try:
            return kernel(*args, **kwargs)
        except Declined:
            pass  # so that PyTorch's error does not seem to come from handling this one
        return own.call_boxed(keys, *args, **kwargs)

    return routed
