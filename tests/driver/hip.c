/* A stand-in for the calls of libamdhip64.so that `bind` makes. Each line of `gpus` is a device
 * that the job may open. Only masks of plain numbers are read. */
#include "machine.h"

#include <fcntl.h>

static int visible[MAX_GPUS], count = -1;
static __thread int current;

static void narrow(const char *mask) {
    int kept[MAX_GPUS], length = 0, number, taken;
    if (!mask) return;
    for (; sscanf(mask, "%d%n", &number, &taken) == 1 && number < count; mask += taken + (mask[taken] == ','))
        kept[length++] = visible[number];
    memcpy(visible, kept, sizeof kept);
    count = length;
}

static int check(int ordinal) {
    if (count < 0) {
        load_machine();
        open("/dev/kfd", O_RDWR);
        for (count = 0; count < gpu_count; count++) visible[count] = count;
        narrow(getenv("ROCR_VISIBLE_DEVICES"));
        narrow(getenv("HIP_VISIBLE_DEVICES") ?: getenv("CUDA_VISIBLE_DEVICES"));
    }
    return ordinal >= 0 && ordinal < count ? 0 : 101;
}

const char *hipGetErrorName(int code) { return code == 2 ? "hipErrorOutOfMemory" : "hipErrorInvalidDevice"; }
int hipGetDevice(int *ordinal) { *ordinal = current; return check(0); }
int hipSetDevice(int ordinal) { return check(ordinal) ?: (current = ordinal, 0); }
int hipDeviceGetUuid(char *bytes, int ordinal) {
    return check(ordinal) ?: (memcpy(bytes, gpus[visible[ordinal]].uuid + 4, 16), 0);
}
int hipFree(void *pointer) {
    static char held[MAX_GPUS];
    if (held[current]) return 0;
    if (!charge(visible[current], 100 << 20)) return 2;
    held[current] = 1;
    note("context", visible[current]);
    return 0;
}
