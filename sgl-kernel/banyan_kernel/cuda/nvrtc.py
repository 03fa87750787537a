"""Compiles, caches and launches CUDA C++. NVRTC and its bindings come with torch's CUDA wheels."""

import contextlib
import ctypes
import hashlib
import os
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

Argument = Tensor | int | float | None


def compile_source(name: str, constants: dict[str, int], architecture: str) -> bytes:
    """The machine code of `name`.cu with these macros, from the disk cache if it is there."""
    source = resources.files("banyan_kernel.cuda").joinpath(f"{name}.cu").read_bytes()
    options = [f"-arch={architecture}", "-std=c++17", *(f"-D{key}={value}" for key, value in constants.items())]
    digest = hashlib.sha256(source + repr((options, _check(nvrtc.nvrtcVersion()))).encode()).hexdigest()
    cached = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "banyan" / f"{name}-{digest[:32]}.cubin"
    with contextlib.suppress(OSError):
        return cached.read_bytes()

    program = _check(nvrtc.nvrtcCreateProgram(source, f"{name}.cu".encode(), 0, [], []))
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        log = bytes(_check(nvrtc.nvrtcGetProgramLogSize(program)))
        nvrtc.nvrtcGetProgramLog(program, log)
        raise RuntimeError(f"NVRTC could not compile {name}.cu with {constants}:\n{log.decode()}")
    code = bytes(_check(nvrtc.nvrtcGetCUBINSize(program)))
    _check(nvrtc.nvrtcGetCUBIN(program, code))
    _check(nvrtc.nvrtcDestroyProgram(program))
    with contextlib.suppress(OSError):  # a read-only home only costs the next start some seconds
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cached.parent, delete=False) as file:
            file.write(code)
        os.replace(file.name, cached)
    return code


class Kernel:
    """The function `name` of `name`.cu, loaded on the current device. It is launched as a programmatic dependent."""

    def __init__(self, name: str, constants: dict[str, int], threads: int, shared_bytes: int) -> None:
        major, minor = torch.cuda.get_device_capability()
        module = _check(driver.cuModuleLoadData(compile_source(name, constants, f"sm_{major}{minor}a")))
        self._function = _check(driver.cuModuleGetFunction(module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _check(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))
        dependent = driver.CUlaunchAttribute()
        dependent.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = 1
        self._config = config = driver.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX, config.sharedMemBytes = threads, shared_bytes
        config.attrs, config.numAttrs = [dependent], 1

    def launch(self, blocks: int, *arguments: Argument) -> None:
        self._config.gridDimX = blocks
        self._config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        values = [_marshal(argument) for argument in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        _check(driver.cuLaunchKernelEx(self._config, self._function, ctypes.addressof(pointers), 0))


def _marshal(argument: Argument) -> Any:
    if isinstance(argument, int | float):
        return ctypes.c_int(argument) if isinstance(argument, int) else ctypes.c_float(argument)
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())


def _check(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status != 0:
        raise RuntimeError(f"A CUDA call failed with {status.name}.")
    return values[0] if len(values) == 1 else values
