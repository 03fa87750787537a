"""Makes it an error for a step to read a device value back, on a GPU and on a CPU alike."""

import contextlib
import sys
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from banyan_kernel import reference
from banyan_kernel.weights import Foreign

# Each either copies a value to the host, or gives a result whose shape depends on the values.
READS = {"item", "tolist", "numpy", "cpu", "equal", "__bool__", "__int__", "__float__", "__index__", "__array__"}
READS |= {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "allclose"}
# Code whose tensors are the host's on a GPU too, or that is replaced there. A source file's path holds the first
# string, and if the second is given, it is the function's name.
EXEMPT = [
    ("banyan_kernel/reference/", None),
    ("banyan_kernel/states.py", None),  # only the reference kernels call it
    ("runner/host_copies.py", None),
    ("runner/in_flight.py", "collect"),  # it reads downloads, behind the step's one wait
    ("runner/control/", None),  # between steps
    ("distributed/groups.py", None),  # gloo passes through the host
    ("site-packages/transformers/", None),
    ("banyan/models/vision/", None),
    ("test_vision_models.py", "_count"),  # it stands in for a tower
    ("test/support/logit_processors.py", None),
]


class DeviceRead(AssertionError):
    pass


def _is_exempt(frame):
    while frame:
        code = frame.f_code
        if any(path in code.co_filename and name in (None, code.co_name) for path, name in EXEMPT):
            return True
        frame = frame.f_back
    return False


def _has_mask(index):
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, torch.Tensor) and part.dtype == torch.bool for part in parts)


class _NoReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        reads = name in READS or (name == "__getitem__" and _has_mask(args[1]))
        reads |= name == "repeat_interleave" and isinstance(args[-1], torch.Tensor) and "output_size" not in kwargs
        if reads and not _is_exempt(sys._getframe()):
            raise DeviceRead(f"{name} would make the host wait for the device")
        return function(*args, **kwargs)


def _unwatched(kernel):
    """Only for speed: the reference kernels are exempt anyway."""

    def run(*args, **kwargs):
        if any(isinstance(arg, Foreign) for arg in args):  # torchao's tensors need their __torch_function__
            return kernel(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            return kernel(*args, **kwargs)

    return run


@contextlib.contextmanager
def no_sync():
    """On a GPU, torch itself finds every wait but an event's. On a CPU, the calls that would wait are refused."""
    with contextlib.ExitStack() as stack:
        if torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        else:
            for name in reference.__all__:
                stack.enter_context(mock.patch.object(reference, name, _unwatched(getattr(reference, name))))
            stack.enter_context(_NoReads())
        yield
