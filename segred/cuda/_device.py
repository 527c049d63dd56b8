"""A GPU as primitives see it."""

from segred._core.arrays import Array
from segred._core.layout import contiguous
from segred._core.tracing import Symbol
from segred.cuda import _elementwise, _fold, _gather, _group, _sample, _scan, _scatter, _softmax
from segred.cuda._launch import Launcher
from segred.cuda._queue import Queue


class CudaDevice(Launcher):
    elementwise, group, fold, gather, scan, sample = _elementwise, _group, _fold, _gather, _scan, _sample
    scatter, softmax = _scatter, _softmax

    def download(self, array: Array) -> Symbol:
        array = contiguous(self, array)
        return self.read(self.command(Queue.download, array, array.shape, array.dtype))
