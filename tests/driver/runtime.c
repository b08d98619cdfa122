/* The CUDA runtime calls that torch and CuPy need. LD_PRELOAD puts them ahead of the real ones.
 * Device memory is host memory that is never reserved. Kernels fail, or with the option
 * idle_kernels they do nothing. */
#include "cuda.h"

#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>

#define HEADER 4096
typedef struct { size_t bytes; int gpu; } Header;

static __thread int last_error;
static int fail(int code) { return code ? last_error = code : 0; }
#define TRY(call) do { int code = (call); if (code) return fail(code); } while (0)

int cudaSetDevice(int ordinal) {
    static char held[MAX_GPUS];
    intptr_t context;
    TRY(cuInit(0));
    if (ordinal < 0 || ordinal >= visible_count) return fail(INVALID_DEVICE);
    if (!held[ordinal]) TRY(cuDevicePrimaryCtxRetain(&context, ordinal));
    held[ordinal] = 1;
    current = ordinal;
    return 0;
}
static int enter(void) { return broken ? broken : cudaSetDevice(current < 0 ? 0 : current); }

int cudaGetDevice(int *ordinal) { TRY(cuInit(0)); *ordinal = current < 0 ? 0 : current; return 0; }
int cudaGetDeviceCount(int *count) { *count = 0; TRY(cuInit(0)); *count = visible_count; return 0; }
int cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaGetLastError(void) { int code = last_error; last_error = 0; return code; }
int cudaPeekAtLastError(void) { return last_error; }
int cudaDeviceSynchronize(void) { return fail(enter()); }

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int ordinal) {
    TRY(cuInit(0));
    if (ordinal < 0 || ordinal >= visible_count) return fail(INVALID_DEVICE);
    Gpu *gpu = &gpus[visible[ordinal]];
    *properties = (struct cudaDeviceProp){
        .totalGlobalMem = gpu->total - gpu->reserved, .major = 9, .multiProcessorCount = 132,
        .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
        .maxGridSize = {2147483647, 65535, 65535}, .maxThreadsDim = {1024, 1024, 64},
        .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = 227 << 10,
        .sharedMemPerMultiprocessor = 228 << 10, .regsPerMultiprocessor = 65536,
        .pciBusID = gpu->bus, .integrated = gpu->unified};
    strcpy(properties->name, gpu->name);
    uuid_bytes(option("runtime_disagrees", 0) ? &gpus[(visible[ordinal] + 1) % gpu_count] : gpu,
               properties->uuid.bytes);
    return 0;
}
int cudaGetDeviceProperties_v2(struct cudaDeviceProp *properties, int ordinal) {
    return cudaGetDeviceProperties(properties, ordinal);
}
int cuDeviceGetAttribute(int *value, int attribute, int ordinal);
int cudaDeviceGetAttribute(int *value, int attribute, int ordinal) {
    TRY(cuInit(0));
    return fail(cuDeviceGetAttribute(value, attribute, ordinal));
}

int cuDeviceGetPCIBusId(char *text, int size, int ordinal);
int cudaDeviceGetPCIBusId(char *text, int size, int ordinal) {
    TRY(cuInit(0));
    return fail(cuDeviceGetPCIBusId(text, size, ordinal));
}

int cuMemGetInfo_v2(size_t *free, size_t *total);
int cudaMemGetInfo(size_t *free, size_t *total) { TRY(enter()); return cuMemGetInfo_v2(free, total); }
static void *block_of(size_t bytes, int gpu) {
    char *start = mmap(0, HEADER + bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) abort();
    *(Header *)start = (Header){bytes, gpu};
    return start + HEADER;
}
int cudaMalloc(void **pointer, size_t bytes) {
    TRY(enter());
    if (bytes >> 62 || !charge(visible[current], bytes)) return fail(OUT_OF_MEMORY);
    *pointer = block_of(bytes, visible[current]);
    return 0;
}
int cudaFree(void *pointer) {
    if (!pointer) return fail(enter());
    Header *header = (Header *)((char *)pointer - HEADER);
    charge(header->gpu, -(int64_t)header->bytes);
    return munmap(header, HEADER + header->bytes);
}

/* The stream-ordered allocator, for torch's cudaMallocAsync. A pool is its ordinal plus one. It keeps
 * what is freed until it is trimmed, as it does once torch has raised its threshold. */
static struct { uint64_t reserved, used; } pools[MAX_GPUS];
int cudaDeviceGetDefaultMemPool(intptr_t *pool, int ordinal) { *pool = ordinal + 1; return 0; }
int cudaMemPoolSetAttribute(void) { return 0; }
int cudaDeviceGetGraphMemAttribute(int ordinal, int attribute, uint64_t *value) { return *value = 0; }
int cudaMemPoolGetAttribute(intptr_t pool, int attribute, uint64_t *value) {
    *value = attribute < cudaMemPoolAttrUsedMemCurrent ? pools[pool - 1].reserved : pools[pool - 1].used;
    return 0;
}
int cudaMemPoolTrimTo(intptr_t pool) {
    charge(visible[pool - 1], pools[pool - 1].used - pools[pool - 1].reserved);
    pools[pool - 1].reserved = pools[pool - 1].used;
    return 0;
}
int cudaMallocAsync(void **pointer, size_t bytes) {
    TRY(enter());
    int64_t growth = pools[current].used + bytes - pools[current].reserved;
    if (growth > 0 && !charge(visible[current], growth)) return fail(OUT_OF_MEMORY);
    if (growth > 0) pools[current].reserved += growth;
    pools[current].used += bytes;
    *pointer = block_of(bytes, current);
    return 0;
}
int cudaFreeAsync(void *pointer) {
    Header *header = (Header *)((char *)pointer - HEADER);
    pools[header->gpu].used -= header->bytes;
    return munmap(header, HEADER + header->bytes);
}

/* The driver's virtual memory calls, for torch's expandable segments. */
int cuMemAddressReserve(void **pointer, size_t bytes) {
    *pointer = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *pointer == MAP_FAILED ? OUT_OF_MEMORY : 0;
}
int cuMemAddressFree(void *pointer, size_t bytes) { return munmap(pointer, bytes); }
int cuMemCreate(Header **handle, size_t bytes) {
    if (!charge(visible[current], bytes)) return OUT_OF_MEMORY;
    *handle = malloc(sizeof **handle);
    **handle = (Header){bytes, visible[current]};
    return 0;
}
int cuMemRelease(Header *handle) { charge(handle->gpu, -(int64_t)handle->bytes); free(handle); return 0; }
int cuMemMap(void) { return 0; }
int cuMemUnmap(void) { return 0; }
int cuMemSetAccess(void) { return 0; }

int cudaHostAlloc(void **pointer, size_t bytes) { return !(*pointer = malloc(bytes)); }
int cudaFreeHost(void *pointer) { free(pointer); return 0; }
int cudaMemcpy(void *to, const void *from, size_t bytes) { memmove(to, from, bytes); return 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t bytes) { return cudaMemcpy(to, from, bytes); }
int cudaMemcpyPeerAsync(void *to, int a, const void *from, int b, size_t bytes) { return cudaMemcpy(to, from, bytes); }
int cudaMemcpyPeer(void *to, int a, const void *from, int b, size_t bytes) { return cudaMemcpy(to, from, bytes); }
int cudaMemset(void *to, int value, size_t bytes) { memset(to, value, bytes); return 0; }
int cudaMemsetAsync(void *to, int value, size_t bytes) { return cudaMemset(to, value, bytes); }
int cudaDeviceCanAccessPeer(int *can) { return *can = 0; }
int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes) {
    *attributes = (struct cudaPointerAttributes){0};
    return 0;
}

static int kernel(void) { return atoi(option("idle_kernels", "0")) ? 0 : NO_KERNEL; }
int cudaLaunchKernel(void) { return fail(kernel()); }
int cudaLaunchKernelExC(void) { return fail(kernel()); }
int cudaFuncSetAttribute(void) { return fail(kernel()); }
int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
    return fail(kernel());
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 2; return fail(kernel()); }
int cuLaunchKernel(void) { return kernel(); }
int cuModuleLoadData(void **module) { *module = malloc(1); return kernel(); }
int cuModuleGetFunction(void **function) { *function = malloc(1); return kernel(); }
int cuModuleUnload(void *module) { free(module); return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return *status = 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *greatest = -1; return *least = 0; }
#define MAKES_HANDLE(name) int name(void **handle) { return !(*handle = malloc(1)); }
MAKES_HANDLE(cudaEventCreate) MAKES_HANDLE(cudaEventCreateWithFlags)
MAKES_HANDLE(cudaStreamCreateWithFlags) MAKES_HANDLE(cudaStreamCreateWithPriority)
#define DOES_NOTHING(name) int name(void) { return fail(broken); }
DOES_NOTHING(cudaEventDestroy) DOES_NOTHING(cudaEventQuery) DOES_NOTHING(cudaEventRecord)
DOES_NOTHING(cudaEventRecordWithFlags) DOES_NOTHING(cudaEventSynchronize)
DOES_NOTHING(cudaStreamQuery) DOES_NOTHING(cudaStreamSynchronize) DOES_NOTHING(cudaStreamWaitEvent)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)

/* torch finds the driver's calls through this, and insists on finding some that it never makes. */
static int unsupported(void) { return 801; }
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, int *status) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (!*function) *function = unsupported;
    if (status) *status = 0;
    return 0;
}

/* CuPy links against these. */
#define UNSUPPORTED(name) int name(void) { return unsupported(); }
UNSUPPORTED(cuCtxCreate_v2) UNSUPPORTED(cuCtxDestroy_v2) UNSUPPORTED(cuFuncGetAttribute)
UNSUPPORTED(cuFuncSetAttribute) UNSUPPORTED(cuLaunchCooperativeKernel)
UNSUPPORTED(cuLinkAddData_v2) UNSUPPORTED(cuLinkAddFile_v2) UNSUPPORTED(cuLinkComplete)
UNSUPPORTED(cuLinkCreate_v2) UNSUPPORTED(cuLinkDestroy)
UNSUPPORTED(cuModuleGetGlobal_v2) UNSUPPORTED(cuModuleLoad)
UNSUPPORTED(cuOccupancyMaxActiveBlocksPerMultiprocessor)
UNSUPPORTED(cuOccupancyMaxPotentialBlockSize) UNSUPPORTED(cuStreamGetCtx)

/* torch 2.7 looks these up in the library itself. */
UNSUPPORTED(cuMemGetAllocationGranularity) UNSUPPORTED(cuMemExportToShareableHandle)
UNSUPPORTED(cuMemImportFromShareableHandle) UNSUPPORTED(cuMemsetD32Async) UNSUPPORTED(cuStreamWriteValue32)
