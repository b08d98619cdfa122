"""Telling whether an error means that memory ran out. No GPU library is imported."""

import builtins
import errno
import re
from collections.abc import Iterator

# A smaller batch can't cure these, whatever the error's type says.
_FATAL = re.compile(
    r"""
      illegal[ _]?(memory[ ]access|address|instruction)
    | misaligned[ _]?address | hardware[ _]?stack[ _]?error | invalid[ ]program[ ]counter
    | device-side[ ]assert[ ]triggered | (cuda|hip)_?error_?assert
    | unspecified[ ]launch[ ]failure | (cuda|hip)_?error_?launch_?(fail|timeout)
    | launch[ ]timed[ ]out | uncorrectable[ ](ecc|nvlink) | ecc_?uncorrectable
    | memory[ ]access[ ]fault | _error_device_lost | number[ ]of[ ]registers
    | no[ ]space[ ]left[ ]on[ ]device | disk[ ]quota[ ]exceeded | too[ ]many[ ]open[ ]files
    | \b(cuInit|hipInit|cudaGetDeviceCount)\b | at[ ]driver[ ]init
    | shared[ ]memory[ ]size[ ]limit | out[ ]of[ ]resource: | hardware[ ]limit
    # Limits of the system, and the steps that run into them.
    | ibv_(reg_|create_)\w+ | memlock | max_map_count | (cu|cuda|hip)Ipc\w+Handle
    | shared[ ]memory[ ](segment|\(shm\)) | out[ ]of[ ]shared[ ]memory | pthread_create
    | in[ ]static[ ]TLS[ ]block | can't[ ]start[ ]new[ ]thread
    """,
    re.IGNORECASE | re.VERBOSE,
)

# A runtime's own name or code for it, which no message has by chance.
_CODE = re.compile(
    r"""
      (cuda|hip)Error(MemoryAllocation|OutOfMemory) | std::bad_alloc
    | (CUDA|CUDART|HIP|ZE_RESULT|UR_RESULT|PI|VK|CL|MUSA)_(ERROR_)?OUT_OF_((DEVICE|HOST)_)?MEMORY
    | (CUDA|CUDART)_ERROR_MEMORY_ALLOCATION
    # AMD's and Intel's runtimes say this of a full GPU. CUDA's LAUNCH_OUT_OF_RESOURCES is not that.
    | \b(HSA_STATUS|UR_RESULT|PI)_(ERROR_)?OUT_OF_RESOURCES
    | zeMemAlloc\w*.{0,80}ZE_RESULT_ERROR_UNSUPPORTED_SIZE
    | MEM_OBJECT_ALLOCATION_FAILURE | memory[ ]object[ ]allocation[ ]failure
    | (CL|OpenCL)[ ]error:?[ ]?\(?-[46]\b
    | \b(error|failure|code|status)[ :=(]{0,3}2\)?[ ,:.('"]{0,4}out[ ]of[ ]memory
    | \b(CUDA|HIP|XPU)[ ](runtime[ ]|driver[ ])?(error[ ]?(\(2\))?[ ]?:[ ]?)?out[ ]of[ ]memory
    # cuBLAS, cuDNN, cuFFT, cuRAND, cuSOLVER, cuSPARSE, MKL, and their HIP and ROCm twins.
    | (status|fft|error)_?((device|host)_)?alloc(ation)?_?failed
    | roc(blas|sparse)_status_memory_error
    # NCCL and RCCL.
    | failed[ ]to[ ](CUDA|HIP)[ ](host[ ])?(c|m)?alloc
    """,
    re.IGNORECASE | re.VERBOSE,
)

# Another cause that a runtime gives. It outweighs "allocation failed", but not a `_CODE`.
_OTHER_CAUSE = re.compile(
    r"""
      (?-i:\b(cuda|hip)Error(?!MemoryAllocation|OutOfMemory)[A-Z]\w+)
    | (?-i:\b(CUDA|HIP|ZE_RESULT|UR_RESULT)_ERROR_(?!OUT_OF_|MEMORY_ALLOCATION)[A-Z_]+)
    | (?-i:\bCL_(INVALID_(?!BUFFER_SIZE)|DEVICE_NOT_)[A-Z_]+)
    | invalid[ ](argument|device|value|context|resource[ ]handle) | initiali[sz]ation[ ]error
    | no[ ](CUDA|ROCm)-capable[ ]device | driver[ ]version[ ]is[ ]insufficient
    | (busy[ ]or|devices[ ]are)[ ]unavailable | operation[ ]not[ ](permitted|supported)
    | driver[ ]shutting[ ]down | context[ ]is[ ]destroyed | permission[ ]denied
    """,
    re.IGNORECASE | re.VERBOSE,
)

# Limits of a kernel's launch and of 32-bit indexes.
_SIZE_LIMIT = re.compile(
    r"""
      invalid[ ]configuration[ ]argument | error_?invalid_?configuration
    | (CUDA|HIP)[ ]error:[ ]invalid[ ]argument
    | \[(CUDA|HIP)\]:[ ](code:[ ]1,[ ]messs?age:[ ])?invalid[ ]argument
    | cuLaunchKernel\w*\b.{0,40}CUDA_ERROR_INVALID_VALUE | INVALID_(GLOBAL_WORK|BUFFER)_SIZE
    | invalid[ ]buffer[ ]size | canUse32BitIndexMath | can_use_32bit_indexing
    | 32.?bit[ ](index|int) | \b(INT|INT32|UINT32)_MAX\b | int32_t[ ]max
    | numeric_limits<u?int(32_t)?> | integer[ ]out[ ]of[ ]range
    | (exceed|larger|greater|less|smaller|<=?).{0,30}\b(65,?535|2147483647)\b
    | too[ ]many[ ](blocks|elements) | grid[ _]?(size|dim).{0,40}(exceed|too[ ]large)
    | CUDNN_STATUS_NOT_SUPPORTED | input[ ]tensor[ ]is[ ]too[ ]large
    """,
    re.IGNORECASE | re.VERBOSE,
)

_TOO_SMALL = re.compile(
    r"""
      expected[ ]more[ ]than[ ]1[ ]value[ ]per[ ]channel
    | batch[ _]size.{0,40}(at[ ]least|(greater|larger|more)[ ]than|>=?)[ ]?([12]|one|two)\b
    """,
    re.IGNORECASE | re.VERBOSE,
)

_OUT_OF_MEMORY = re.compile(
    r"""
    # Most libraries, in words.
      out[ _]?of[ _]?((device|host)[ _])?memory(?![ ](bounds|range))
    | (can't|cannot|can[ ]not|could[ ]not|couldn't|failed[ ]to|unable[ ]to)[ ]allocate
      [ ](\w+[ ])?(memory|buffer|request[ ]for|[0-9])
    | not[ ]enough[ ]memory | insufficient[ ]memory | bad[ _]alloc(ation)?\b
    | (memory|resource|blas|solver|sparse|USM)[ _]?allocation[ ](of[ ].{1,40}[ ])?failed
    | RESOURCE_EXHAUSTED:.{0,200}allocat | memory[ ]allocation[ ](error|failure)
    | (?-i:\bCL_OUT_OF_RESOURCES\b|^cl\w+[ ]failed:[ ]OUT_OF_RESOURCES)
    | (?-i:\bOOM\b)[ ](when|trying) | failed[ ]with[ ]OOM
    # One block is larger than the device allows, as under Metal, Vulkan, WebGPU and OpenCL.
    | (allocat|buffer[ ]size|bytes).{0,60}(exceed|(greater|larger)[ ]than).{0,30}
      (max\w*[ _]?((allowed|mem|memory)[ _]?)?(buffer|alloc)|allocation[ ]limit)
    # torch's allocators.
    | would[ ]exceed[ ]allowed[ ]memory | ^allocation[ ]on[ ]device | invalid[ ]buffer[ ]size:
    | NVML_SUCCESS[ ]==[ ].{0,200}CUDACachingAllocator
    # RMM, TensorFlow and ONNX Runtime.
    | maximum[ ]pool[ ]size[ ]exceeded | dst[ ]tensor[ ]is[ ]not[ ]initialized
    | is[ ]smaller[ ]than[ ]requested[ ]bytes[ ]of
    # Ambiguous: a library that can't get its workspace says only that it failed.
    | (not_initialized|internal_error),?[ ]when[ ]calling[ ]`(cu|hip)\w+Create\(
    | unable[ ]to[ ]find[ ](a[ ]valid[ ]cuDNN[ ]algorithm|an[ ]engine[ ]to[ ]execute)
    | failed[ ]to[ ]get[ ]convolution[ ]algorithm | (cu|hip)fft_internal_error
    | sparse_status_insufficient_resources | insufficient[ ]resources[ ]when[ ]calling
    """,
    re.IGNORECASE | re.VERBOSE,
)

# malloc, or a library's own function that is named after it, as cudaMalloc and SUPERLU_MALLOC are.
_ALLOCATOR = r"((?<!trace)malloc|calloc|(?<!p)realloc|memalign|aligned_alloc)\w*"
_ALLOCATOR_FAILED = re.compile(
    rf"""
    ( {_ALLOCATOR} (\(.{{0,80}}\) | [ ]of[ ].{{1,40}})?
      [ ](fail(s|ed|ure)\b(?![ ]to[ ]) | returned[ ]null)
    | (failed[ ]to|unable[ ]to|cannot|can't|could[ ]not)[ ]\w*?{_ALLOCATOR}\b
    | SUPERLU_MALLOC[ ]
    )
    (?!.{{0,40}}:[ ]?[a-z]+[ ][a-z])  # words after a colon give a cause of their own
    """,
    re.IGNORECASE | re.VERBOSE,
)

# These types are about a key, a name or a path, which may say anything.
_NAMING = (AttributeError, LookupError, NameError, SyntaxError, UnicodeError, Warning)
# These often quote a value too, but libraries also raise them for a runtime's errors.
_QUOTING = (ArithmeticError, AssertionError, ImportError, OSError, TypeError, ValueError)
_QUOTED = re.compile(r"""(?<!\w)(?<!failure 2 )b?('[^'\n]*'|"[^"\n]*")(?!\w)""")
_XLA_STATUS = ("RESOURCE_EXHAUSTED", "Resource exhausted")
_NUMPY_TOO_BIG = "array is too big"
# A worker's error arrives as the text of its whole traceback.
_MERELY_DURING = "During handling of the above exception, another exception occurred:"


def is_oom(error: BaseException) -> bool:
    """Return whether an error means that memory ran out, so that a smaller batch may cure it.

    It follows `__cause__` and exception groups. A fatal sign anywhere among those, such as an
    illegal access or a full disk, makes the answer False.

    Args:
        error: An exception from any library. That library need not be imported.

    Returns:
        True if memory ran out, on a GPU or on the host.

    Raises:
        TypeError: `error` is not an exception.

    Example:
        >>> rankmap.is_oom(RuntimeError("CUDA error: out of memory"))
        True
    """
    if not isinstance(error, BaseException):
        raise TypeError(f"error is {error!r}; it must be the exception itself.")
    return any(_says_oom(each, text) for each, text in _symptoms(error))


def is_size_limit(error: BaseException) -> bool:
    """Whether an error is one that a size past a kernel's or an index's limit gives."""
    return any(_SIZE_LIMIT.search(text) for _, text in _symptoms(error))


def is_too_small(error: BaseException) -> bool:
    """Whether an error says that a batch has too few items to take statistics of."""
    return any(_TOO_SMALL.search(text) for _, text in _symptoms(error))


def _symptoms(error: BaseException) -> list[tuple[BaseException, str]]:
    """The linked errors that may tell of a cause, with their texts. Empty if any is fatal."""
    texts = [(each, _text(each)) for each in linked(error)]
    if any(not isinstance(each, Exception) or _FATAL.search(text) for each, text in texts):
        return []
    return [(each, text) for each, text in texts if not isinstance(each, _NAMING)]


def linked(error: BaseException, *, contexts: bool = False) -> Iterator[BaseException]:
    """An error, its causes and its groups' members, each once."""
    seen: set[int] = set()
    waiting: list[BaseException | None] = [error]
    while waiting:
        each = waiting.pop()
        if each is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting.append(each.__cause__)
            if contexts:
                waiting.append(each.__context__)
            # By name, because Python 3.10 has groups only from a backport.
            if _is_named(each, "BaseExceptionGroup"):
                waiting += getattr(each, "exceptions", ())


def _is_named(error: BaseException, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(error).__mro__)


def _text(error: BaseException) -> str:
    try:
        return str(error).rpartition(_MERELY_DURING)[2]
    except Exception:  # an error that can't be printed is judged by its type
        return ""


def _says_oom(error: BaseException, text: str) -> bool:
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM
    is_quoting = isinstance(error, _QUOTING) and not text.startswith(_XLA_STATUS)
    is_builtin = getattr(builtins, type(error).__name__, None) is type(error)
    if is_quoting and is_builtin:
        text = _QUOTED.sub("", text)
    if _OTHER_CAUSE.search(text):
        # C++ libraries report any failed allocation as bad_alloc, whatever its cause.
        return bool(_CODE.search(text.replace("std::bad_alloc", "")))
    # PyCUDA has a MemoryError of its own, which doesn't derive from Python's.
    if _is_named(error, "MemoryError", "OutOfMemoryError") or _CODE.search(text):
        return True
    if is_quoting and is_builtin:
        return isinstance(error, ValueError) and text.startswith(_NUMPY_TOO_BIG)
    if is_quoting:
        text = _QUOTED.sub("", text)
    return bool(_OUT_OF_MEMORY.search(text) or _ALLOCATOR_FAILED.search(text))
