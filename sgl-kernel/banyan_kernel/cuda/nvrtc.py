"""Compiles, caches and launches CUDA C++. NVRTC and its bindings come with torch's CUDA wheels."""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

with contextlib.suppress(ImportError):  # a CPU install has none, and launches nothing
    from cuda.bindings import driver, nvrtc

LINE = 64  # elements in a line of a tile in shared memory


def obstacle() -> str | None:
    """Why nothing can be compiled here. A torch that is not from PyPI may come without the bindings."""
    try:
        major, minor = _check(nvrtc.nvrtcVersion())
    except NameError:
        return "the package cuda-bindings is missing"
    except Exception as error:  # the library is loaded at its first call, with errors that differ by release
        return f"NVRTC does not load: {error}"
    return None if major >= 12 else f"NVRTC is {major}.{minor}, and they need 12.0"


def compile_with_report(name: str, macros: dict[str, int], architecture: str) -> tuple[bytes, str]:
    """The machine code of `name`.cu, and the assembler's report on it. Any .cuh file beside it can be included."""
    headers = _headers()
    program = _check(
        nvrtc.nvrtcCreateProgram(
            _read(f"{name}.cu"), f"{name}.cu".encode(), len(headers), list(headers.values()), list(headers)
        )
    )
    options = [f"-arch={architecture}", "-std=c++17", "--ptxas-options=--verbose"]
    # From 12.9 on, NVRTC has a cache of its own, and a hit there comes without the assembler's report.
    if tuple(_check(nvrtc.nvrtcVersion())) >= (12, 9):
        options.append("--no-cache")
    options += [f"-D{key.upper()}={value:d}" for key, value in macros.items()]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = bytes(_check(nvrtc.nvrtcGetProgramLogSize(program)))
    _check(nvrtc.nvrtcGetProgramLog(program, log))
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC could not compile {name}.cu with {macros}:\n{log.decode()}")
    code = bytes(_check(nvrtc.nvrtcGetCUBINSize(program)))
    _check(nvrtc.nvrtcGetCUBIN(program, code))
    _check(nvrtc.nvrtcDestroyProgram(program))
    return code, log.decode()


def _read(file_name: str) -> bytes:
    return resources.files("banyan_kernel.cuda").joinpath(file_name).read_bytes()


def _headers() -> dict[bytes, bytes]:
    names = sorted(file.name for file in resources.files("banyan_kernel.cuda").iterdir())
    return {name.encode(): _read(name) for name in names if name.endswith(".cuh")}


def compile_source(name: str, macros: dict[str, int], architecture: str) -> bytes:
    """Compiles `name`.cu, unless the disk cache has it."""
    inputs = (_read(f"{name}.cu"), _headers(), macros, architecture, _check(nvrtc.nvrtcVersion()))
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
    cached = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "banyan" / f"{name}-{digest[:32]}.cubin"
    with contextlib.suppress(OSError):
        return cached.read_bytes()

    code, _ = compile_with_report(name, macros, architecture)
    with contextlib.suppress(OSError):  # a read-only home only costs the next start some seconds
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cached.parent, delete=False) as file:
            file.write(code)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave an empty file, which no later start could load
        os.replace(file.name, cached)
    return code


@functools.cache
def kernel(name: str, threads: int, shared_bytes: int, leaves_room: bool = False, **macros: int) -> Callable[..., None]:
    """A function of (blocks, *arguments) that launches `name` of `name`.cu with programmatic dependent launch.

    `leaves_room` keeps the multiprocessor's other shared memory free, so that the next kernel can start beside it.
    """
    major, minor = torch.cuda.get_device_capability()
    module = _check(driver.cuModuleLoadData(compile_source(name, macros, f"sm_{major}{minor}a")))
    function = _check(driver.cuModuleGetFunction(module, name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _check(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    if leaves_room:  # the driver would make the rest of the multiprocessor's memory a cache
        carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        _check(driver.cuFuncSetAttribute(function, carveout, 100))
    dependent = driver.CUlaunchAttribute()
    dependent.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    dependent.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX = threads
    config.sharedMemBytes = shared_bytes
    config.attrs = [dependent]
    config.numAttrs = 1

    def launch(blocks: int, *arguments: Any) -> None:
        config.gridDimX = blocks
        config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        values = [_marshal(argument) for argument in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        _check(driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))

    return launch


def box_map(tensor: Tensor, lines: int) -> bytes:
    """A kernel's TensorMap for a contiguous 16-bit tensor [z, y, x], whose box is `lines` lines along y."""
    return _box_map(tensor.data_ptr(), *tensor.shape, lines)


@functools.lru_cache(4096)
def _box_map(address: int, depth: int, height: int, width: int, lines: int) -> bytes:
    # L2 promotion widens each fetch to 256 bytes, which prefetches a row's next line.
    # It slows rows that are not a multiple of 128 bytes, such as those of gpt-oss's experts.
    promotions = driver.CUtensorMapL2promotion
    is_aligned = width % LINE == 0
    encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        3,
        address,
        [driver.cuuint64_t(size) for size in (width, height, depth)],
        [driver.cuuint64_t(stride) for stride in (2 * width, 2 * width * height)],
        [driver.cuuint32_t(size) for size in (LINE, lines, 1)],
        [driver.cuuint32_t(1)] * 3,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        promotions.CU_TENSOR_MAP_L2_PROMOTION_L2_256B if is_aligned else promotions.CU_TENSOR_MAP_L2_PROMOTION_NONE,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(_check(encoded).getPtr(), 128)


def _marshal(argument: Tensor | bytes | int | float | None) -> Any:
    match argument:
        case int():
            return ctypes.c_int(argument)
        case float():
            return ctypes.c_float(argument)
        case bytes():
            return ctypes.create_string_buffer(argument)
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())


def _check(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status != 0:
        raise RuntimeError(f"A CUDA call failed with {status.name}.")
    return values[0] if len(values) == 1 else values
