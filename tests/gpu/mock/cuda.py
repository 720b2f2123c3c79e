"""Importing this adds two mock CUDA devices, with as much of `torch.cuda` as the tests reach.

`set_sync_debug_mode("error")` works as on a GPU. A CUDA graph's capture refuses to wait for the
device, as a real one does, but it runs its kernels at once and cannot be replayed.
"""

import itertools
import os
import threading
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from torch.nn.parallel import comm

from tests.gpu.mock import devices

os.environ.setdefault("TRITON_INTERPRET", "1")  # before anything imports Triton
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or the extension would give host addresses to a real GPU

import torch._dynamo

COUNT, MEMORY = 2, 80 << 30
PROPERTIES = SimpleNamespace(
    name="mock", major=9, minor=0, total_memory=MEMORY, multi_processor_count=132, L2_cache_size=0
)

_library = devices.install("cuda", COUNT)


class Stream:
    _handles = itertools.count()  # the first, 0, is the default stream's

    def __init__(self, device=None):
        self.cuda_stream = next(self._handles)

    def wait_stream(self, other):
        pass


DEFAULT_STREAM = Stream()


class _Thread(threading.local):
    stream, is_capturing = DEFAULT_STREAM, False


_thread = _Thread()


@contextmanager
def stream(chosen, is_capturing=False):
    before = _thread.stream, _thread.is_capturing
    _thread.stream, _thread.is_capturing = chosen, is_capturing
    try:
        yield
    finally:
        _thread.stream, _thread.is_capturing = before


@contextmanager
def graph(cuda_graph, **options):
    before = _library.forbid_waits(True)
    try:
        with stream(options.get("stream") or Stream(), is_capturing=True):
            yield
    finally:
        _library.forbid_waits(before)


def _index(device):
    return torch.cuda._utils._get_device_index(device, optional=True, allow_cpu=True)


def _exchange_device(index):
    if index < 0:
        return -1
    before = torch.accelerator.current_device_index()
    torch.accelerator.set_device_index(index)
    return before


def _returning(value):
    return lambda *args, **kwargs: value


torch._C._cuda_getDevice = torch._C._accelerator_getDeviceIndex
torch._C._cuda_getCurrentRawStream = lambda index: _thread.stream.cuda_stream
vars(torch.cuda).update(
    _lazy_init=_returning(None),
    is_available=_returning(True),
    is_bf16_supported=_returning(True),
    device_count=_returning(COUNT),
    get_device_properties=_returning(PROPERTIES),
    mem_get_info=_returning((MEMORY, MEMORY)),
    memory_allocated=_returning(0),
    memory_reserved=_returning(0),
    max_memory_allocated=_returning(0),
    reset_peak_memory_stats=_returning(None),
    set_device=lambda device: _exchange_device(_index(device)),
    _exchange_device=_exchange_device,
    _maybe_exchange_device=partial(_exchange_device),  # torch.compile needs two functions
    synchronize=lambda device=None: torch.accelerator.synchronize(),
    set_sync_debug_mode=lambda mode: _library.forbid_waits(mode in ("error", 2)),
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    Stream=Stream,
    stream=stream,
    default_stream=_returning(DEFAULT_STREAM),
    current_stream=lambda device=None: _thread.stream,
    CUDAGraph=object,
    graph=graph,
    is_current_stream_capturing=lambda: _thread.is_capturing,
)


def _broadcast(tensors, devices, buffer_size=0):
    """As in torch, the first device gets the tensors, and others views of one for each dtype."""

    def copies_on(index):
        copies = {}
        for dtype in {tensor.dtype for tensor in tensors}:
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            flat = torch.cat([tensor.detach().flatten() for tensor in alike]).cuda(index)
            for tensor, part in zip(alike, flat.split([t.numel() for t in alike]), strict=True):
                copies[tensor] = part.view(tensor.shape).data  # which counts its own writes
        return [copies[tensor] for tensor in tensors]

    return [list(tensors), *map(copies_on, devices[1:])]


def _scatter(tensor, devices, sizes=None, dim=0, streams=None):
    parts = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(sizes, dim)
    return tuple(part.cuda(index) for part, index in zip(parts, devices, strict=False))


def _gather(tensors, dim=0, destination=None):
    return torch.cat([tensor.to(destination) for tensor in tensors], dim)


comm.broadcast_coalesced, comm.scatter, comm.gather = _broadcast, _scatter, _gather
comm.nccl.is_available = _returning(False)


def _histc(x, *args):
    """Count integers too, as CUDA does for Transformers' experts and the CPU does not."""
    counts = x.new_empty(0, dtype=torch.float32)
    return torch.histc(x.float(), *args, out=counts).to(x.dtype)


_OVERRIDES = torch.library.Library("aten", "IMPL")
_OVERRIDES.impl("histc", _histc, "AutogradCUDA")

if os.environ["TRITON_INTERPRET"] == "1":
    from tests.gpu.mock import triton_driver

    triton_driver.interpret_launches()
