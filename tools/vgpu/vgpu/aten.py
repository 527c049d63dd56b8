"""Runs PyTorch's own operators on CUDA tensors with their CPU kernels, in stream order.

An operator's meta kernel gives the shapes of its results, which PyTorch's allocator then supplies. The CPU kernel is
queued on the current stream as a host function. Like a launch, it holds addresses and keeps no tensor alive, does not
make the host wait, and can be captured in a graph.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import operator
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._C._dynamo import eval_frame
from torch._ops import OpOverload

from . import memory, streams
from .errors import KernelFault, Status

Arguments = dict[str, Any]
_LIBCUDA = ctypes.CDLL("libcuda.so.1")
_UPPER_KEYS = [
    *"Python PythonTLSSnapshot AutocastCPU AutocastCUDA ADInplaceOrView".split(),
    *"AutogradFunctionality AutogradOther AutogradNestedTensor".split(),
]
_EXCLUDED = functools.reduce(operator.or_, (DispatchKeySet(getattr(DispatchKey, key)) for key in _UPPER_KEYS))
_TAKES_HOST_INDICES = ("aten::index", "aten::_index_put_impl_")
_SHAPED_BY_DEVICE = ("aten::_embedding_bag", "aten::_embedding_bag_forward_only")  # in what they save for backward


def _hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


@contextlib.contextmanager
def _at_kernel_level() -> Iterator[None]:
    """Queued work runs wherever the host happens to wait, perhaps under autocast, a transform or a mode."""
    keys = DispatchKeySet(DispatchKey.BackendSelect)
    with torch._C._ForceDispatchKeyGuard(keys, _EXCLUDED), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def _mapped(function: Callable[[Any], Any], value: Any, kind: Any = torch.Tensor) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {name: _mapped(function, each, kind) for name, each in value.items()}
    return type(value)(_mapped(function, each, kind) for each in value) if type(value) in (list, tuple) else value


def _tensors(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _mapped(found.append, value)
    return found


def _device_of(arguments: Arguments) -> torch.device:
    devices = (tensor.device for tensor in _tensors(arguments) if tensor.is_cuda)
    return next(devices, arguments.get("device"))


def _uploaded(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cuda() if tensor.is_cpu else tensor


class _Operand(NamedTuple):
    """What a kernel knows of a CUDA tensor."""

    address: int  # of the storage
    nbytes: int
    dtype: torch.dtype
    geometry: tuple[int, tuple[int, ...], tuple[int, ...]]  # offset, shape and strides
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Operand:
        storage, geometry = tensor.untyped_storage(), (tensor.storage_offset(), tensor.shape, tensor.stride())
        return cls(storage.data_ptr(), storage.nbytes(), tensor.dtype, geometry, tensor.is_conj(), tensor.is_neg())

    def on_meta(self) -> torch.Tensor:
        return self._over(torch.UntypedStorage(self.nbytes, device="meta"))

    def on_host(self) -> torch.Tensor:
        address = memory.storage(self.address, self.nbytes) if self.nbytes else 0
        return self._over(torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), self.nbytes))

    def _over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.geometry)
        torch._C._set_conj(tensor, self.is_conj)
        torch._C._set_neg(tensor, self.is_neg)
        return tensor


def _held(value: Any) -> Any:
    """A tensor on the host is a scalar, which a launch takes by value."""
    return _mapped(lambda tensor: _Operand.of(tensor) if tensor.is_cuda else tensor.clone(), value)


def _store(target: Any, result: Any) -> None:
    if isinstance(target, _Operand):
        tensor = target.on_host()  # the CPU leaves out some results that only a backward pass on CUDA would read
        if result is not None and result.numel() and tensor.numel() and not tensor.is_set_to(result):
            tensor.copy_(result)
    elif isinstance(target, list | tuple):
        for pair in zip(target, result, strict=True):
            _store(*pair)


_jobs: dict[int, tuple[Callable[[], None], bool]] = {}
_job_numbers = itertools.count(1)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
@_hidden_from_dynamo
def _run_job(number: int) -> None:
    job, is_captured = _jobs[number]
    if not is_captured:
        del _jobs[number]
    with _at_kernel_level():
        job()


def _enqueue(job: Callable[[], None]) -> None:
    number, stream = next(_job_numbers), torch.cuda.current_stream().cuda_stream
    _jobs[number] = job, torch.cuda.is_current_stream_capturing()
    torch.cuda.check_error(_LIBCUDA.cuLaunchHostFunc(ctypes.c_void_p(stream), _run_job, ctypes.c_void_p(number)))


class Operator:
    def __init__(self, op: OpOverload) -> None:
        self._op, self._schema = op, op._schema

    @functools.cached_property
    def _written(self) -> list[str]:
        return [each.name for each in self._schema.arguments if each.alias_info and each.alias_info.is_write]

    @_hidden_from_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip((each.name for each in self._schema.arguments), args, strict=False)) | kwargs
        with _at_kernel_level(), torch.cuda.device(_device_of(arguments)):
            self._prepare(arguments)
            seeds = self._seeds(arguments)
            is_dense = all(tensor.layout == torch.strided for tensor in _tensors(arguments))
            if is_dense and self._schema.name not in _SHAPED_BY_DEVICE:
                held = _held(arguments)
                sketch = _mapped(_Operand.on_meta, held, _Operand)
                try:
                    results = self._call(sketch, "meta")
                except Exception:  # a shape depends on the data, or the arguments are wrong and the CPU will say how
                    pass
                else:
                    return self._queue(arguments, sketch, results, seeds)
            return self._run_now(arguments, seeds)

    def _prepare(self, arguments: Arguments) -> None:
        name = self._schema.name
        if name in _TAKES_HOST_INDICES and arguments["self"].is_cuda:
            arguments["indices"] = _mapped(_uploaded, arguments["indices"])
        tensors = _tensors(arguments)
        if len(devices := {str(each.device) for each in tensors if each.is_cuda or each.ndim}) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {sorted(devices)}")
        if not torch._C._should_allow_numbers_as_tensors(name.removeprefix("aten::")):
            for each in self._schema.arguments:  # a number that PyTorch had wrapped in a tensor arrives bare
                value = arguments.get(each.name)
                if isinstance(value, int | float | complex) and each.type == torch.TensorType.get():
                    arguments[each.name] = torch.tensor(value, dtype=torch.result_type(tensors[0], value))

    def _seeds(self, arguments: Arguments) -> random.Random | None:
        """Advances the CUDA generator, and returns a seed for each run of the kernel."""
        if torch.Tag.nondeterministic_seeded not in self._op.tags:
            return None
        generator = arguments.get("generator") or torch.cuda.default_generators[torch.cuda.current_device()]
        if "generator" in arguments:
            arguments["generator"] = None
        if torch.cuda.is_current_stream_capturing():
            return random.Random(next(_job_numbers))
        generator.set_offset(generator.get_offset() + 4)
        return random.Random(f"{generator.initial_seed()} {generator.get_offset()}")

    def _call(self, arguments: Arguments, device: str, seeds: random.Random | None = None) -> Any:
        arguments = _mapped(lambda _: torch.device(device), arguments, torch.device)
        positional = (each.name for each in self._schema.arguments if not each.kwarg_only)
        args = [arguments.pop(name) for name in positional if name in arguments]
        if not seeds:
            return self._op(*args, **arguments)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seeds.getrandbits(63))
            return self._op(*args, **arguments)

    def _pairs(self, arguments: Arguments, twins: Arguments) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor that the operator writes, with its twin on another device."""
        written, their_twins = (_tensors([each.get(name) for name in self._written]) for each in (arguments, twins))
        return list(zip(written, their_twins, strict=True))

    def _queue(self, arguments: Arguments, sketch: Arguments, results: Any, seeds: random.Random | None) -> Any:
        own = {}
        for tensor, twin in self._pairs(arguments, sketch):
            if tensor.shape != twin.shape:
                tensor.resize_(twin.shape)
            own[id(twin)] = tensor

        def allocate(twin: torch.Tensor) -> torch.Tensor:
            if id(twin) in own:
                return own[id(twin)]
            return torch.empty_strided(twin.shape, twin.stride(), dtype=twin.dtype, device="cuda")

        results = _mapped(allocate, results)
        _enqueue(functools.partial(self._job, _held(arguments), _held(results), seeds))
        return results

    def _job(self, arguments: Arguments, targets: Any, seeds: random.Random | None) -> None:
        try:
            _store(targets, self._call(_mapped(_Operand.on_host, arguments, _Operand), "cpu", seeds))
        except Exception as error:  # on hardware, a device-side assertion
            fault = KernelFault(f"{self._op}: {error}")
            fault.status = Status.ASSERT
            streams.unreported_faults.append(fault)

    def _run_now(self, arguments: Arguments, seeds: random.Random | None) -> Any:
        """Waits for the stream, and copies the tensors to the host and back."""
        copies, own = _mapped(torch.Tensor.cpu, arguments), {}
        results = self._call(copies, "cpu", seeds)
        for tensor, copy in self._pairs(arguments, copies):
            if tensor.layout != torch.strided:
                tensor.resize_as_sparse_(copy.cuda())
            elif tensor.shape != copy.shape:
                tensor.resize_(copy.shape)
            own[id(copy)] = tensor.copy_(copy)
        return _mapped(lambda result: own[id(result)] if id(result) in own else result.cuda(), results)


class Copy(Operator):
    """Leaves to PyTorch the copies that it makes with cudaMemcpyAsync."""

    def __init__(self, op: OpOverload) -> None:
        super().__init__(op)
        self._original = torch.library.get_kernel(op, "CUDA")

    @_hidden_from_dynamo
    def __call__(self, target: torch.Tensor, source: Any, non_blocking: bool = False) -> Any:
        with _at_kernel_level():
            if not isinstance(source, torch.Tensor):
                return target.fill_(source)
            forms = {(each.dtype, each.shape, each.is_conj(), each.is_neg()) for each in (target, source)}
            is_plain = len(forms) == 1 and target.is_contiguous() and source.is_contiguous()
            if is_plain or target.device != source.device or source._is_zerotensor() or target._is_zerotensor():
                return self._original.call_boxed(DispatchKeySet(DispatchKey.CUDA), target, source, non_blocking)
        return super().__call__(target, source)
