"""Stand-ins for Triton's driver: for a card that is not there, and for running on the mock."""

import inspect
import threading
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import interpreter

# Triton's target, the multiprocessors, and the bytes of shared memory that one program may have.
CARDS = {
    "sm_80": (("cuda", 80, 32), 108, 163 << 10),
    "sm_90": (("cuda", 90, 32), 132, 227 << 10),
    "gfx942": (("hip", "gfx942", 64), 304, 64 << 10),
}

launches = []  # the name of each kernel that ran on the mock, and whether Triton's front end did
_interpreting = threading.Lock()  # the interpreter patches Triton's language while it runs


def set_driver(card, **members):
    """Make Triton compile for `card`, and return the stand-in for its driver."""
    target, multiprocessors, shared_bytes = CARDS[card]
    facts = {"multiprocessor_count": multiprocessors, "max_shared_mem": shared_bytes}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget(*target),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: facts),
    )
    vars(driver).update(members)
    triton.runtime.driver.set_active(driver)
    return driver


def set_mock_driver():
    """Make the driver ask torch for the current device and stream, as the real one does."""
    return set_driver(
        "sm_90",
        get_current_device=torch.cuda.current_device,
        get_current_stream=torch._C._cuda_getCurrentRawStream,
    )


class _InPlace(interpreter.GridExecutor):
    """Interprets on the arguments' own memory, which on the mock is the host's."""

    def _init_args_hst(self, args, kwargs):
        return args, kwargs

    def _restore_args_dev(self, *_):
        pass


class InterpretedKernel(CompiledKernel):
    """What a launch returns on the mock. It fails for arguments that need another compilation."""

    def __init__(self, function, arguments):
        self._interpreted, self._arguments = function, arguments
        self.src, self.name, self.module = None, function.__name__, "loaded"
        self.function, self.packed_metadata = torch.cuda.current_device(), "metadata"

    def run(self, x, y, z, stream, function, packed_metadata, metadata, enter, leave, *arguments):
        assert function == torch.cuda.current_device(), "the kernel is another device's"
        assert stream == torch.cuda.current_stream().cuda_stream
        if enter is not None:
            enter(metadata)
        pairs = zip(self._arguments, arguments, strict=True)
        self.interpret((x, y, z), [_as_compiled_for(*pair) for pair in pairs], is_direct=True)

    def interpret(self, grid, arguments, is_direct):
        kernel = self._interpreted
        with _interpreting:
            launches.append((self.name, is_direct))
            _InPlace(kernel.rewrite(), kernel.arg_names, grid)(*arguments)


def _as_compiled_for(first, given):
    if not isinstance(first, Pointer):
        assert first is None or given == first, "a kernel that is kept ready has fixed numbers"
        return first
    address = given if isinstance(given, int) else given.data_ptr()
    assert first.address % 16 or not address % 16, "it was compiled for an aligned address"
    return Pointer(address, first.dtype)


class Pointer:
    def __init__(self, address, dtype):
        self.address, self.dtype = address, dtype

    def data_ptr(self):
        return self.address


def interpret_launches():
    """Make an interpreted launch check its tensors' devices, and return a kernel to run again."""

    def run(function, *args, grid, warmup, **options):
        signature = inspect.signature(function.fn)
        named = {name: value for name, value in options.items() if name in signature.parameters}
        arguments = list(signature.bind(*args, **named).arguments.values())
        for i, argument in enumerate(arguments):
            if isinstance(argument, torch.Tensor):
                assert argument.get_device() == torch.cuda.current_device(), "a foreign pointer"
                arguments[i] = Pointer(argument.data_ptr(), argument.dtype)
        kernel = InterpretedKernel(function, arguments)
        kernel.interpret(grid, arguments, is_direct=False)
        return kernel

    interpreter.InterpretedFunction.run = run
    set_mock_driver()
