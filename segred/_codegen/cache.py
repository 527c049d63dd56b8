"""Keeps compiled kernels on disk. Whatever goes wrong there costs only a compile.

Numba's own cache would not notice a change to another source file. It also numbers a function's variants in an index
that processes overwrite, so that one could load the code for another's processor, and it trusts what it reads. Here a
kernel is one file, named after all that shapes its code, and checked by a hash.
"""

import contextlib
import hashlib
import inspect
import pickle
import sys
import uuid
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, serialize

from segred._codegen.binding import Function
from segred._codegen.digest import digest

_HASH_BYTES = 32


class KernelCache(caching.NullCache):
    """Stands in for a dispatcher's cache, for a function that went through `name_variant`."""

    def __init__(self, function: Function, target: object, reduce: Function, rebuild: Function) -> None:
        key = function.__qualname__, target, numba.__version__, llvmlite.__version__, sys.implementation.cache_tag
        # The code that writes and reads the file counts too, since it sets the format.
        self._name = f"{function.__name__}-{digest((repr(key), KernelCache, reduce, rebuild))[:32]}.kernel"
        self._function, self._reduce, self._rebuild = function, reduce, rebuild

    def _path(self) -> Path:
        """Use the first of Numba's folders that takes a file."""
        source = inspect.getfile(self._function)
        locators = [caching.UserProvidedCacheLocator] * bool(numba.config.CACHE_DIR)
        for kind in (*locators, caching.InTreeCacheLocator, caching.UserWideCacheLocator):
            with contextlib.suppress(OSError):
                (locator := kind(self._function, source)).ensure_cache_path()
                return Path(locator.get_cache_path(), self._name)
        raise OSError("no folder can be written to")

    def load_overload(self, signature: object, context: object) -> Any:
        with contextlib.suppress(OSError):
            stored = (path := self._path()).read_bytes()
            if stored[:_HASH_BYTES] == hashlib.sha256(stored[_HASH_BYTES:]).digest():
                caching._cache_log("[cache] data loaded from %r", str(path))
                return self._rebuild(context, pickle.loads(stored[_HASH_BYTES:]))
        return None

    def save_overload(self, signature: object, compiled: object) -> None:
        payload = serialize.dumps(self._reduce(compiled))
        with contextlib.suppress(OSError):
            partial = (path := self._path()).with_suffix(f".{uuid.uuid4().hex}")
            try:
                partial.write_bytes(hashlib.sha256(payload).digest() + payload)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            caching._cache_log("[cache] data saved to %r", str(path))
