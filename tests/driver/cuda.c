/* A stand-in for libcuda.so.1. A context is its device's ordinal plus one. */
#include "cuda.h"

#include <pthread.h>

int visible[MAX_GPUS], visible_count, broken;
__thread int current = -1;
static int started, retained[MAX_GPUS];

#define READY if (!started) return NOT_INITIALIZED
#define DEVICE(ordinal) READY; if (ordinal < 0 || ordinal >= visible_count) return INVALID_DEVICE; \
    Gpu *gpu __attribute__((unused)) = &gpus[visible[ordinal]]

static void forget(void) { started = 0; }
__attribute__((constructor)) static void start(void) { pthread_atfork(0, 0, forget); }

/* Narrow `list` by a mask, and return its new length. */
static int apply(const char *mask, int *list, int length) {
    int kept[MAX_GPUS], count = 0, by_uuid = strspn(mask + strspn(mask, " "), "GPUMI") >= 3;
    char *rest = strdup(mask), *entry, *end;
    while ((entry = strsep(&rest, ","))) {
        int found = -1, matches = 0;
        entry += strspn(entry, " ");
        if (by_uuid) {
            for (int i = 0; *entry && i < length; i++) {
                Gpu *gpu = &gpus[list[i]];
                char older[96] = "";
                if (gpu->card >= 0) snprintf(older, sizeof older, "MIG-%s/%d/%d", gpus[gpu->card].uuid, gpu->memory, list[i] - gpu->memory);
                if (!strncmp(gpu->uuid, entry, strlen(entry)) || !strcmp(older, entry)) found = list[i], matches++;
            }
        } else {
            long number = strtol(entry, &end, 10);
            if (end != entry && number >= 0 && number < length) found = list[number], matches++;
        }
        if (matches != 1) break;
        for (int i = 0; i < count; i++)
            if (kept[i] == found) return 0;
        kept[count++] = found;
    }
    memcpy(list, kept, sizeof kept);
    return count;
}

int cuInit(unsigned flags) {
    if (started) return 0;
    load_machine();
    note("cuInit", -1);
    if (option("hang", 0)) sleep(600);
    if (option("cuda_init", 0)) return atoi(option("cuda_init", 0));

    const char *order = getenv("CUDA_DEVICE_ORDER"), *mask = getenv("CUDA_VISIBLE_DEVICES");
    int by_speed = !order || strcmp(order, "PCI_BUS_ID"), count = 0;
    for (int i = 0; i < gpu_count; i++) {
        if (gpus[i].lost || gpus[i].mig) continue;
        int place = count++;
        for (; by_speed && place && gpus[visible[place - 1]].speed < gpus[i].speed; place--)
            visible[place] = visible[place - 1];
        visible[place] = i;
    }
    if (option("mps_mask", 0)) count = apply(option("mps_mask", 0), visible, count);
    if (mask) count = apply(mask, visible, count);
    for (int i = 0; i < count && atoi(option("driver", "580")) < 570; i++)
        if (gpus[visible[i]].card >= 0) visible[0] = visible[i], count = 1;
    visible_count = count;
    started = count > 0;
    return started ? 0 : NO_DEVICE;
}

int cuGetErrorName(int code, const char **text) {
    *text = code == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
          : code == UNAVAILABLE   ? "CUDA_ERROR_DEVICE_UNAVAILABLE"
          : code == NO_DEVICE     ? "CUDA_ERROR_NO_DEVICE"
          : code == ASSERT        ? "CUDA_ERROR_ASSERT"
                                  : "CUDA_ERROR_UNKNOWN";
    return 0;
}
int cuGetErrorString(int code, const char **text) { return cuGetErrorName(code, text); }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }

void uuid_bytes(const Gpu *gpu, char *bytes) {
    for (const char *digit = gpu->uuid + strlen(gpu->uuid) - 36; *digit; digit += 2) {
        digit += *digit == '-';
        sscanf(digit, "%2hhx", bytes++);
    }
}

int cuDeviceGetCount(int *count) { READY; *count = visible_count; return 0; }
int cuDeviceGet(int *device, int ordinal) { DEVICE(ordinal); *device = ordinal; return 0; }
int cuDeviceGetUuid_v2(char *bytes, int ordinal) { DEVICE(ordinal); uuid_bytes(gpu, bytes); return 0; }
int cuDeviceGetUuid(char *bytes, int ordinal) {
    DEVICE(ordinal);
    uuid_bytes(gpu->card < 0 ? gpu : &gpus[gpu->card], bytes);
    return 0;
}
int cuDeviceGetName(char *text, int size, int ordinal) {
    DEVICE(ordinal);
    snprintf(text, size, "%s", gpu->name);
    return 0;
}
int cuDeviceGetPCIBusId(char *text, int size, int ordinal) {
    DEVICE(ordinal);
    snprintf(text, size, "0000:%02X:00.0", gpu->bus);
    return 0;
}
int cuDeviceGetAttribute(int *value, int attribute, int ordinal) {
    DEVICE(ordinal);
    switch (attribute) { /* as on an H100 */
    case 5: *value = 2147483647; break;  /* the widest grid */
    case 16: *value = 132; break;        /* multiprocessors */
    case 18: *value = gpu->unified; break;
    case 75: *value = 9; break;          /* the major version */
    case 81: *value = 228 << 10; break;  /* a multiprocessor's shared memory */
    case 97: *value = 227 << 10; break;  /* a block's */
    default: *value = 0;
    }
    return 0;
}
int cuDeviceTotalMem_v2(size_t *total, int ordinal) { DEVICE(ordinal); *total = gpu->total - gpu->reserved; return 0; }

int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *active) {
    DEVICE(ordinal);
    *flags = 0;
    *active = retained[ordinal] > 0;
    return 0;
}
/* As an H100's captures show, a little of each context is charged to no process. */
#define UNLISTED (7 << 20)
static int64_t context_bytes(void) {
    /* Lazy loading came with CUDA 11.7 (R515), and is the default from 12.2 (R535). */
    const char *mode = getenv("CUDA_MODULE_LOADING") ?: "";
    int release = atoi(option("driver", "580"));
    int is_eager = !strcmp(mode, "EAGER") || release < (strcmp(mode, "LAZY") ? 535 : 515);
    return (atoll(option("context_mib", "525")) + 360 * is_eager) << 20;
}
int cuDevicePrimaryCtxRetain(intptr_t *context, int ordinal) {
    DEVICE(ordinal);
    if (!retained[ordinal]) {
        if (gpu->exclusive && !claim(visible[ordinal])) return UNAVAILABLE;
        if (!charge_partly(visible[ordinal], context_bytes(), UNLISTED)) return OUT_OF_MEMORY;
        note("context", visible[ordinal]);
    }
    retained[ordinal]++;
    *context = ordinal + 1;
    return 0;
}
int cuDevicePrimaryCtxRelease_v2(int ordinal) {
    DEVICE(ordinal);
    if (!--retained[ordinal]) charge_partly(visible[ordinal], -context_bytes(), -UNLISTED);
    return 0;
}
int cuCtxSetCurrent(intptr_t context) { READY; current = context - 1; return 0; }
int cuCtxGetCurrent(intptr_t *context) { READY; *context = current + 1; return 0; }
int cuCtxGetDevice(int *ordinal) { READY; *ordinal = current; return current < 0 ? NO_CONTEXT : 0; }
int cuCtxSynchronize(void) { READY; return current < 0 ? NO_CONTEXT : broken; }
int cuMemGetInfo_v2(size_t *free, size_t *total) {
    READY;
    if (current < 0) return NO_CONTEXT;
    *free = room(visible[current]) - (atoll(option("hami_usage_mib", "0")) << 20); /* it may wrap */
    return cuDeviceTotalMem_v2(total, current);
}

/* What a device-side assert does: the context fails from now on. */
void standin_break_context(void) { broken = ASSERT; }
