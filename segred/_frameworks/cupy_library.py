"""CuPy arrays in and out, from CuPy's memory pool and on its current stream."""

from collections.abc import Hashable, Sequence
from typing import Any

import cupy

from segred._dispatch import raw_of, run, viewed
from segred._engine.records import Array
from segred._frameworks.memory import Lender, borrowed, publish
from segred._operands.library import Library
from segred._primitives.calls import arrays_of


class _CuPy(Library):
    def is_on_gpu(self, raw: Any) -> bool:
        return True

    def may_keep(self, raw: Any) -> bool:
        # Work that is being captured in a CUDA graph has not run.
        with raw.device:
            return not cupy.cuda.get_current_stream().is_capturing()

    def publish(self, raw: Any) -> None:
        publish(self.view(raw))

    def place_of(self, raw: Any) -> Hashable:
        return self, raw.device.id

    def view(self, raw: Any) -> Array:
        with raw.device:
            return borrowed(raw.data.ptr, raw.shape, raw.strides, raw.dtype, raw, cupy.cuda.get_current_stream().ptr)

    def placed_like(self, array: Array, like: Any) -> Any:
        with like.device:
            return cupy.asarray(raw_of(array, self))

    def apply(self, call: Any) -> Sequence[Any]:
        lender = Lender(cupy.empty, self.view, cupy.reshape)
        with self.first_in(arrays_of(call)).device:
            return run(viewed(call), lender, lender.deliver)


LIBRARY = _CuPy()
