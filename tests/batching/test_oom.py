"""The labels here are model-labelled: true if a smaller batch can cure the error."""

import builtins
import errno
import sys

import numpy
import pytest

from rankmap import is_oom, max_batch_size

ASYNC = "\nCUDA kernel errors might be asynchronously reported at some other API call."
DEBUG_HINT = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."

# Each row is a class's name, its base, and the part of its message that a library fixes.
CURABLE = [
    ("OutOfMemoryError", RuntimeError, "CUDA out of memory. Tried to allocate 3.00 GiB."),
    ("OutOfMemoryError", RuntimeError, "HIP out of memory. Tried to allocate 1.00 GiB."),
    ("OutOfMemoryError", RuntimeError, "Allocation on device "),
    ("AcceleratorError", RuntimeError, f"CUDA error: out of memory{ASYNC}{DEBUG_HINT}"),
    ("RuntimeError", None, "XPU out of memory. Tried to allocate 4.00 GiB."),
    ("RuntimeError", None, "Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)"),
    ("RuntimeError", None, "MPS backend out of memory (MPS allocated: 5.00 GB)"),
    ("RuntimeError", None, "Invalid buffer size: 30.00 GB"),
    ("RuntimeError", None, "DefaultCPUAllocator: can't allocate memory: you tried to allocate 9"),
    ("RuntimeError", None, "DefaultCPUAllocator: not enough memory: you tried to allocate 9"),
    (
        "RuntimeError",
        None,
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp"',
    ),
    ("RuntimeError", None, "Allocation on device 0 would exceed allowed memory."),
    ("RuntimeError", None, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(h)`"),
    ("RuntimeError", None, "CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
    ("RuntimeError", None, "cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
    ("RuntimeError", None, "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    ("RuntimeError", None, "Unable to find a valid cuDNN algorithm to run convolution"),
    ("RuntimeError", None, "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED"),
    ("RuntimeError", None, "HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`"),
    ("RuntimeError", None, "miopenStatusAllocFailed"),
    ("RuntimeError", None, "rocblas_status_memory_error"),
    ("RuntimeError", None, "HIPFFT_ALLOC_FAILED"),
    ("RuntimeError", None, "hipErrorOutOfMemory"),
    ("RuntimeError", None, "std::bad_alloc"),
    ("BackendCompilerFailed", RuntimeError, "raised:\nOutOfMemoryError: CUDA out of memory."),
    ("DistBackendError", RuntimeError, "ncclUnhandledCudaError: Cuda failure 2 'out of memory'"),
    ("OutOfMemoryError", MemoryError, "Out of memory allocating 1,024 bytes"),
    ("CUDARuntimeError", RuntimeError, "cudaErrorMemoryAllocation: out of memory"),
    ("CuFFTError", RuntimeError, "CUFFT_ALLOC_FAILED"),
    ("CuSparseError", RuntimeError, "CUSPARSE_STATUS_INSUFFICIENT_RESOURCES"),
    ("CURANDError", RuntimeError, "CURAND_STATUS_ALLOCATION_FAILED"),
    ("CudaAPIError", Exception, "[2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY"),
    ("MemoryError", Exception, "cuMemAlloc failed: out of memory"),
    ("MemoryError", None, "std::bad_alloc: Maximum pool size exceeded"),
    ("XlaRuntimeError", RuntimeError, "RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes."),
    ("ValueError", None, "RESOURCE_EXHAUSTED: Failed to allocate request for 1.00GiB"),
    ("XlaRuntimeError", RuntimeError, "RESOURCE_EXHAUSTED: Error allocating device buffer"),
    ("XlaRuntimeError", RuntimeError, "INTERNAL: cuSolver allocation failed"),
    ("Fail", Exception, "CUBLAS failure 3: the resource allocation failed"),
    ("ResourceExhaustedError", Exception, "OOM when allocating tensor with shape[8,8]"),
    ("ResourceExhaustedError", Exception, "failed to allocate memory [Op:AddV2]"),
    ("InternalError", Exception, "Dst tensor is not initialized."),
    ("RuntimeException", Exception, "Failed to allocate memory for requested buffer of size 8"),
    ("Fail", Exception, "Available memory of 4 is smaller than requested bytes of 8"),
    ("XGBoostError", ValueError, "Memory allocation error on worker 0: std::bad_alloc"),
    ("LightGBMError", Exception, "[CUDA] out of memory cuda_tree.cpp 12"),
    ("OSError", None, "(External) CUDA error(2), out of memory."),
    ("ValueError", None, "cuMemAlloc failed: CUDA_ERROR_OUT_OF_MEMORY"),
    ("AssertionError", None, "Kernel launch failed: hipErrorOutOfMemory"),
    ("TVMError", TypeError, "CUBLAS_STATUS_ALLOC_FAILED"),
    ("RuntimeError", None, "failed to cudaMalloc 4096 bytes (error 2 out of memory)"),
    ("DistBackendError", RuntimeError, "ncclUnhandledCudaError: Failed to CUDA calloc 64 bytes"),
    ("DistBackendError", RuntimeError, "Last error:\nFailed to CUDA host alloc 64 bytes"),
    ("LogicError", Exception, "clEnqueueNDRangeKernel failed: MEM_OBJECT_ALLOCATION_FAILURE"),
    ("RuntimeError", None, "OpenCL Error (-4): when calling clEnqueueWriteBuffer"),
    ("RuntimeError", None, "clCreateBuffer: CL_OUT_OF_HOST_MEMORY"),
    ("RuntimeError", None, "ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY"),
    # Intel's runtimes, under each of their names.
    ("RuntimeError", None, "level_zero backend failed: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)"),
    ("RuntimeError", None, "Native API returns: -5 (PI_ERROR_OUT_OF_RESOURCES)"),
    ("ValueError", None, "Native API returns: -5 (PI_OUT_OF_RESOURCES)"),
    ("USMAllocationError", Exception, "USM allocation failed"),
    # One block is larger than the device allows.
    ("RuntimeError", None, "to allocate 9 bytes which is greater than the maximum allowed buffer"),
    ("GPUValidationError", Exception, "Buffer size 9 is greater than the maximum buffer size (8)"),
    ("RuntimeError", None, "Buffer size (9) exceeds the max buffer size limit (8)."),
    ("RuntimeError", None, "Requested buffer size exceeds device memory allocation limit"),
    ("RuntimeError", None, "The size of 9 bytes exceeds CL_DEVICE_MAX_MEM_ALLOC_SIZE"),
    ("RuntimeError", None, "can NOT allocate memory block with size larger than 4GB!"),
    ("RuntimeError", None, "zeMemAllocDevice: ZE_RESULT_ERROR_UNSUPPORTED_SIZE"),
    ("RuntimeError", None, "[METAL] Command buffer execution failed: Insufficient Memory"),
    # A C library's own allocator.
    ("RuntimeError", None, "SUPERLU_MALLOC fails for buf in intMalloc() at line 1 in file m.c"),
    ("RuntimeError", None, "SUPERLU_MALLOC failed for buf in doubleCalloc()\n at line 6"),
    ("RuntimeError", None, "SUPERLU_MALLOC t_colptr[] at line 9 in file get_perm_c.c"),
    ("RuntimeError", None, "Malloc fails for local work[]. at line 1 in file dgstrs.c"),
    ("RuntimeError", None, "dLUWorkInit: malloc fails for local iworkptr[]"),
    ("SolverError", Exception, "calloc(8, n) failed"),
    ("RuntimeError", None, "realloc of size 4096 failed"),
    ("RuntimeError", None, "fftw_malloc returned NULL"),
    ("RuntimeError", None, "posix_memalign failed"),
    ("RuntimeError", None, "could not malloc the workspace"),
    ("RuntimeError", None, "memory allocation of 4096 bytes failed"),
]
INCURABLE = [
    ("MemoryError", None, "std::bad_alloc: CUDA error at: x.hpp: cudaErrorInvalidValue"),
    ("MemoryError", None, "std::bad_alloc: cudaErrorNoDevice no CUDA-capable device is detected"),
    ("RuntimeError", None, "failed to cudaMalloc 64 bytes (error 3 initialization error)"),
    ("RuntimeError", None, "Failed to allocate memory: CUDA_ERROR_INVALID_CONTEXT"),
    ("RuntimeError", None, "No valid configs. OutOfMemoryError: out of resource: k Required: 9"),
    ("DistBackendError", RuntimeError, "Call to ibv_reg_mr failed: Cannot allocate memory"),
    ("RuntimeError", None, "unable to allocate shared memory (shm) for file </torch_1>"),
    ("RuntimeError", None, "cuIpcOpenMemHandle failed. A cause is not enough memory"),
    ("ImportError", None, "libgomp.so: cannot allocate memory in static TLS block"),
    ("OSError", None, "libgomp.so: cannot allocate memory in static TLS block"),
    ("KeyError", None, "cudaErrorMemoryAllocation"),
    ("RegistryError", KeyError, "CUDA_ERROR_OUT_OF_MEMORY"),
    ("ValueError", None, "'CUDA_ERROR_OUT_OF_MEMORY' is not a valid Status"),
    ("AttributeError", None, "module has no attribute cudaErrorMemoryAllocation"),
    ("RuntimeError", None, f"CUDA error: an illegal memory access was encountered{ASYNC}"),
    ("RuntimeError", None, f"CUDA error: device-side assert triggered{DEBUG_HINT}"),
    ("RuntimeError", None, "CUDA error: too many resources requested for launch"),
    ("RuntimeError", None, "CUDA error: invalid device ordinal"),
    ("RuntimeError", None, "HIP error: no kernel image is available for execution on the device"),
    ("RuntimeError", None, "shape '[2, 3]' is invalid for input of size 7"),
    ("RuntimeError", None, "Bus error. The workers are out of shared memory."),
    ("RuntimeError", None, "CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasSgemm(handle)`"),
    ("RuntimeError", None, "Unexpected error from cudaGetDeviceCount(). Error 2: out of memory"),
    ("RuntimeError", None, "no room for zoom in bloom"),
    ("DistBackendError", RuntimeError, "ncclUnhandledCudaError: Cuda failure 1 'invalid argument'"),
    ("OutOfResources", Exception, "out of resource: shared memory, Required: 9, Hardware limit: 8"),
    ("MemoryError", None, "std::bad_alloc: cudaErrorIllegalAddress"),
    ("OutOfMemoryError", RuntimeError, "CUDA error: unspecified launch failure"),
    ("CudaSupportError", ImportError, "Call to cuInit results in CUDA_ERROR_OUT_OF_MEMORY (2)"),
    ("ResourceExhaustedError", Exception, "checkpoint.tmp; No space left on device"),
    ("NVMLError_NoPermission", Exception, "Insufficient Permissions"),
    ("IndexError", None, "index out of range in self"),
    ("KeyError", None, "CUDA out of memory"),
    ("ValueError", None, "'out of memory' is not a valid mode"),
    ("FileNotFoundError", None, "out_of_memory.log"),
    ("RuntimeError", None, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"),
    ("RuntimeError", None, "hipErrorLaunchOutOfResources"),
    ("RuntimeError", None, "UR_RESULT_ERROR_OUT_OF_RESOURCES, then UR_RESULT_ERROR_DEVICE_LOST"),
    ("RuntimeError", None, "PI_ERROR_OUT_OF_RESOURCES after ZE_RESULT_ERROR_DEVICE_LOST"),
    ("RuntimeError", None, "Exceeded the number of registers available. PI_ERROR_OUT_OF_RESOURCES"),
    ("RuntimeError", None, "[metal::malloc] Resource limit (499000) exceeded."),
    ("RuntimeError", None, "The line is longer than the maximum buffer size"),
    ("RuntimeError", None, "The message's size exceeds the maximum allowed size"),
    ("RuntimeError", None, "Factor is exactly singular"),
    ("RuntimeError", None, "malloc failed: negative size"),
    ("RuntimeError", None, "malloc(): corrupted top size"),
    ("RuntimeError", None, "tracemalloc failed"),
    ("RuntimeError", None, "jemalloc failed to start its background thread"),
    ("RuntimeError", None, "prealloc failed, and then dealloc failed"),
    ("ValueError", None, "'malloc failed' is not a valid mode"),
]


def make(name, base, message):
    return (type(name, (base,), {}) if base else getattr(builtins, name))(message)


def raised(function, *arguments):
    with pytest.raises(BaseException) as caught:
        function(*arguments)
    return caught.value


@pytest.mark.parametrize("row", CURABLE, ids=lambda row: row[2][:40])
def test_curable(row):
    assert is_oom(make(*row)) is True


@pytest.mark.parametrize("row", INCURABLE, ids=lambda row: row[2][:40])
def test_incurable(row):
    assert is_oom(make(*row)) is False


def test_true_errors_of_the_host():
    import torch

    assert is_oom(raised(numpy.empty, 1 << 57))
    assert is_oom(raised(numpy.empty, (1 << 40, 1 << 40)))
    assert is_oom(raised(torch.empty, 1 << 57))
    assert is_oom(OSError(errno.ENOMEM, "whatever the locale says"))
    assert not is_oom(raised(numpy.empty, -1))


def chained(error, cause=None, context=None):
    error.__cause__, error.__context__ = cause, context
    return error


def test_causes_count_and_contexts_do_not():
    assert is_oom(chained(KeyError(), chained(RuntimeError("step failed"), MemoryError())))
    assert not is_oom(chained(KeyError(), context=MemoryError()))
    assert not is_oom(chained(MemoryError(), RuntimeError("device-side assert triggered")))
    assert not is_oom(chained(KeyboardInterrupt(), MemoryError()))
    during = "During handling of the above exception, another exception occurred:"
    assert not is_oom(RuntimeError(f"In a worker: CUDA out of memory\n{during}\nKeyError: 3"))


def test_groups():
    if sys.version_info >= (3, 11):
        group = builtins.BaseExceptionGroup
    else:
        from exceptiongroup import BaseExceptionGroup as group
    assert is_oom(group("tasks", [KeyError(), group("inner", [MemoryError()])]))
    assert not is_oom(group("tasks", [KeyError()]))
    assert not is_oom(group("tasks", [MemoryError(), OSError(28, "No space left on device")]))


def test_errors_that_loop_or_cannot_be_printed():
    error = RuntimeError()
    assert not is_oom(chained(error, chained(KeyError(), error)))
    assert is_oom(type("Broken", (MemoryError,), {"__str__": lambda self: 1 / 0})())


def test_a_message_is_not_an_error():
    with pytest.raises(TypeError, match="error is 'out of memory'"):
        is_oom("out of memory")


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("cudaMalloc failed: no kernel image is available for execution on the device"),
        RuntimeError("cudaMalloc(&p, n) failed: system not yet initialized"),
        RuntimeError("hipMalloc failed with error: some cause that nobody has listed"),
        ValueError("invalid literal for int() with base 10: b'CUDA_ERROR_OUT_OF_MEMORY'"),
    ],
)
def test_a_failed_allocation_with_any_other_cause(error):
    assert not is_oom(error)
    assert is_oom(RuntimeError("cudaMalloc failed for 4096 bytes"))


def test_a_programs_own_invalid_configuration_is_no_ceiling():
    def trial(size):
        if size > 2:
            raise RuntimeError("Invalid configuration: batch must be a multiple of 3")

    with pytest.raises(RuntimeError, match="multiple of 3"):
        max_batch_size(trial, max_size=64)
