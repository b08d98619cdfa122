/* A stand-in for libnvidia-ml.so.1. A handle points into `gpus`. */
#include "machine.h"

#include <pthread.h>

enum { UNINITIALIZED = 1, INVALID = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6,
       TOO_SMALL = 7, LOST = 15 };

static int users;
#define READY if (!users) return UNINITIALIZED

static void forget(void) { users = 0; }
__attribute__((constructor)) static void start(void) { pthread_atfork(0, 0, forget); }

int nvmlInitWithFlags(unsigned flags) {
    load_machine();
    hang_if("nvmlInit");
    int code = atoi(option("nvml_init", "0"));
    if (!code) users++;
    return code;
}
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { READY; users--; return 0; }
const char *nvmlErrorString(int code) { return "stand-in error"; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    READY;
    snprintf(text, size, "%s", option("driver", "580.159"));
    return 0;
}
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = 13000; return 0; }
int nvmlSystemGetProcessName(unsigned pid, char *text, unsigned size) {
    snprintf(text, size, "/home/someone/bin/train");
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    READY;
    for (*count = 0; *count < gpu_count && gpus[*count].card < 0;) ++*count;
    return 0;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) {
    READY;
    if (index >= gpu_count || gpus[index].card >= 0) return INVALID;
    *gpu = &gpus[index];
    return gpus[index].lost ? LOST : 0;
}
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, Gpu **gpu) {
    READY;
    for (*gpu = gpus; *gpu < gpus + gpu_count; ++*gpu)
        if ((*gpu)->bus == strtol(strchr(id, ':') + 1, 0, 16)) return 0;
    return NOT_FOUND;
}
int nvmlDeviceGetIndex(Gpu *gpu, unsigned *index) { READY; *index = gpu - gpus; return 0; }
int nvmlDeviceGetUUID(Gpu *gpu, char *text, unsigned size) {
    READY;
    snprintf(text, size, "%s", gpu->uuid);
    return 0;
}
int nvmlDeviceGetName(Gpu *gpu, char *text, unsigned size) {
    READY;
    snprintf(text, size, "%s", gpu->name);
    return 0;
}
int nvmlDeviceGetPciInfo_v3(Gpu *gpu, struct { char old[16]; unsigned domain, bus, rest[3]; char id[32]; } *pci) {
    READY;
    if (strncmp(gpu->uuid + 3, "-", 1)) return NOT_SUPPORTED; /* a Jetson's GPU is on no bus */
    pci->bus = gpu->bus;
    snprintf(pci->id, sizeof pci->id, "00000000:%02X:00.0", gpu->bus);
    return 0;
}

int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, struct { unsigned version; uint64_t total, reserved, free, used; } *info) {
    READY;
    hang_if("nvmlDeviceGetMemoryInfo");
    if (gpu->unified) return NOT_SUPPORTED;
    if (gpu->mig) return NO_PERMISSION;
    int code = atoi(option("nvml_memory", "0"));
    info->total = gpu->total;
    info->reserved = gpu->reserved;
    info->free = free_bytes(gpu - gpus);
    info->used = info->total - info->reserved - info->free;
    if (option("hami_limit_mib", 0)) { /* as HAMi-core's src/nvml/hook.c has it, with no check of either */
        info->total = atoll(option("hami_limit_mib", 0)) << 20;
        info->used = atoll(option("hami_usage_mib", "0")) * (1 << 20);
        info->free = info->total - info->used;
    }
    return code;
}
int nvmlDeviceGetMemoryInfo(Gpu *gpu, struct { uint64_t total, free, used; } *info) {
    struct { unsigned version; uint64_t total, reserved, free, used; } newer = {0};
    int code = nvmlDeviceGetMemoryInfo_v2(gpu, (void *)&newer);
    info->total = newer.total;
    info->free = newer.free;
    info->used = newer.used + newer.reserved;
    return code;
}

int nvmlDeviceGetCudaComputeCapability(Gpu *gpu, int *major, int *minor) {
    READY;
    return sscanf(option("capability", "9.0"), "%d.%d", major, minor) == 2 ? 0 : NOT_SUPPORTED;
}
int nvmlDeviceGetComputeMode(Gpu *gpu, int *mode) { READY; *mode = gpu->exclusive ? 3 : 0; return 0; }
int nvmlDeviceGetCpuAffinity(Gpu *gpu, unsigned words, uint64_t *set) {
    READY;
    set[0] = gpu->cpus;
    return gpu->cpus ? 0 : NOT_SUPPORTED;
}
int nvmlDeviceGetComputeRunningProcesses_v3(
    Gpu *gpu, unsigned *count, struct { unsigned pid; uint64_t bytes; unsigned gi, ci; } *list) {
    READY;
    int pids[256];
    uint64_t bytes[256];
    unsigned room = *count;
    /* A container sees the host's pids or none, and WSL2 has no bytes (nvml.h, nvmlProcessInfo_t). */
    const char *shown = option("processes", "");
    if (!strcmp(shown, "unsupported")) return NOT_SUPPORTED;
    *count = strcmp(shown, "none") ? holders(gpu - gpus, pids, bytes, 256) : 0;
    if (*count > room) return TOO_SMALL;
    uint64_t all = 0;
    for (unsigned i = 0; i < *count; i++) {
        list[i].pid = pids[i] + (strcmp(shown, "hosts") ? 0 : 1 << 22);
        list[i].bytes = strcmp(shown, "no_bytes") ? bytes[i] : -1;
        all += bytes[i];
    }
    /* To the driver, a gVisor sandbox is one process. */
    if (*count && !strcmp(shown, "pid1")) *count = 1, list->pid = 1, list->bytes = all;
    return 0;
}

int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *now, unsigned *pending) {
    READY;
    *now = *pending = gpu->mig;
    return gpu->mig ? 0 : NOT_SUPPORTED;
}
int nvmlDeviceGetMaxMigDeviceCount(Gpu *gpu, unsigned *count) { *count = 7; return 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *gpu, unsigned index, Gpu **slice) {
    for (*slice = gpus; *slice < gpus + gpu_count; ++*slice)
        if ((*slice)->card == gpu - gpus && !index--) return 0;
    return NOT_FOUND;
}
int nvmlDeviceGetGpuInstanceId(Gpu *gpu, unsigned *id) { *id = gpu->memory; return 0; }
int nvmlDeviceGetComputeInstanceId(Gpu *gpu, unsigned *id) { *id = gpu - gpus - gpu->memory; return 0; }
int nvmlDeviceGetNumaNodeId(Gpu *gpu, unsigned *node) {
    *node = gpu->numa;
    return gpu->numa < 0 ? NOT_SUPPORTED : 0;
}

/* torch looks these up, and needs no more than that they exist. */
int nvmlDeviceGetComputeRunningProcesses(Gpu *gpu, unsigned *count, void *list) { return *count = 0; }
int nvmlDeviceGetGpuFabricInfoV(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }

/* The option `nvlinks<GPU>` has two hex digits for each link: the bus at its far end, or 00 if it is down. */
static int far_end(Gpu *gpu, unsigned link) {
    char name[32];
    int bus;
    snprintf(name, sizeof name, "nvlinks%d", (int)(gpu - gpus));
    const char *ends = option(name, "");
    return link < strlen(ends) / 2 && sscanf(ends + 2 * link, "%2x", &bus) ? bus : -1;
}
int nvmlDeviceGetNvLinkState(Gpu *gpu, unsigned link, unsigned *is_up) {
    READY;
    *is_up = far_end(gpu, link) > 0;
    return far_end(gpu, link) >= 0 ? 0 : far_end(gpu, 0) >= 0 ? INVALID : NOT_SUPPORTED;
}
int nvmlDeviceGetNvLinkRemotePciInfo_v2(Gpu *gpu, unsigned link, void *pci) {
    Gpu far = *gpu;
    return (far.bus = far_end(gpu, link)) > 0 ? nvmlDeviceGetPciInfo_v3(&far, pci) : NOT_SUPPORTED;
}
int nvmlDeviceGetTopologyCommonAncestor(Gpu *one, Gpu *other, int *level) {
    READY;
    *level = one->cpus && one->cpus == other->cpus ? 40 : 50; /* NODE, or SYSTEM */
    return 0;
}
