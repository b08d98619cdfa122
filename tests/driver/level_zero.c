/* A stand-in for Intel's Level Zero driver, which the real loader loads. It behaves as
 * intel/compute-runtime does. Each line of `gpus` is a tile, and a card is a run of lines with one
 * bus. `speed` holds the PCI device id, and `unified` marks an integrated GPU.
 *
 * The loader's package has no headers, so fields are placed by their offsets on x86-64 and Arm64.
 * Options make it one of the other drivers that the specification allows.
 * With OLD_LOADER this is instead a loader and a driver in one, from before zesInit. */
#include "machine.h"

enum { LOST = 0x70000001, OUT_OF_MEMORY = 0x70000003, UNINITIALIZED = 0x78000001, UNSUPPORTED = 0x78000003, INVALID = 0x78000004, INVALID_SIZE = 0x78000008,
       UNSUPPORTED_SIZE = 0x78000009 };
#define AT(type, record, offset) (*(type *)((char *)(record) + (offset)))
#define NEED(record, stype) if (AT(int, record, 0) != (stype)) return INVALID
#define OPTIONAL(name) if (strstr(option("unsupported", ""), name)) return UNSUPPORTED

typedef struct { int first, tiles; } Card;
typedef struct { Card *card; unsigned tiles; int is_sub; } Device; /* `tiles` is a set of bits */

static Card cards[MAX_GPUS], *sorted[MAX_GPUS];
static Device devices[MAX_GPUS], sysman_devices[MAX_GPUS];
static int card_count, device_count, sysman_pid, is_legacy, by_bus;
static char *mask, driver[64];

/* The real driver reads these two as its library is loaded, even if only Sysman is wanted. */
__attribute__((constructor)) static void read_settings(void) {
    mask = strdup(getenv("ZE_AFFINITY_MASK") ?: "default");
    by_bus = atoi(getenv("ZE_ENABLE_PCI_ID_DEVICE_ORDER") ?: "0");
}

static void discover(void) {
    if (card_count) return;
    load_machine();
    for (int i = 0; i < gpu_count; i++)
        if (i && gpus[i].bus == gpus[i - 1].bus) cards[card_count - 1].tiles++;
        else cards[card_count++] = (Card){i, 1};
}

static int hand_out(uint32_t *count, void **handles, void *items, int length, size_t size) {
    if (!*count || *count > length) *count = length;
    for (int i = 0; handles && i < *count; i++) handles[i] = (char *)items + i * size;
    return 0;
}

/* Unless it is a serial number, it is made of the PCI address, and so is the same on every node. */
static void write_uuid(void *uuid, Card *card, int part) {
    Gpu *gpu = &gpus[card->first];
    unsigned char bytes[16] = {0x86, 0x80, gpu->speed, gpu->speed >> 8, 0x2f, [8] = gpu->bus, [15] = part};
    if (atoi(option("serial_uuids", "0"))) bytes[0] = 0x11;
    memcpy(uuid, bytes, 16);
}

static void describe(void *properties, Device *device) {
    Gpu *gpu = &gpus[device->card->first];
    AT(int, properties, 16) = 1;
    AT(int, properties, 20) = 0x8086;
    AT(int, properties, 24) = gpu->speed;
    AT(int, properties, 28) |= gpu->unified;
    write_uuid(&AT(char, properties, 96), device->card, device->is_sub ? __builtin_ffs(device->tiles) : 0);
    strcpy(&AT(char, properties, 112), gpu->name);
}

/* The core API. */

static int compare(const void *one, const void *other) {
    Gpu *a = &gpus[(*(Card **)one)->first], *b = &gpus[(*(Card **)other)->first];
    return !by_bus && a->unified != b->unified ? a->unified - b->unified : a->bus - b->bus;
}

static uint32_t to_number(const char *text) {
    char *end;
    uint32_t number = strtoul(text, &end, 0);
    if (end == text) _exit(134); /* std::stoul throws, and nothing catches it */
    return number;
}

static void apply_mask(unsigned *enabled, int is_flat) {
    for (char *rest = mask, *entry; rest && *rest && (entry = strsep(&rest, ","));) {
        char *parts[64];
        int length = 0;
        while (entry && *entry && length < 64) parts[length++] = strsep(&entry, ".");
        uint32_t number = to_number(length ? parts[0] : ""), card = 0;
        if (is_flat) {
            while (card < card_count && number >= sorted[card]->tiles) number -= sorted[card++]->tiles;
            if (card < card_count && length == 1) enabled[card] |= 1 << number;
        } else if (number < card_count && length == 1) {
            enabled[number] = (1 << sorted[number]->tiles) - 1;
        } else if (number < card_count && to_number(parts[1]) < sorted[number]->tiles) {
            if (length > 3) _exit(134);
            if (length == 2) enabled[number] |= 1 << to_number(parts[1]);
        }
    }
}

int zeInit(int flags) {
    static int has_run;
    if (has_run++) return device_count ? 0 : UNINITIALIZED;
    discover();
    note("zeInit", -1);
    OPTIONAL("zeInit");
    if (!card_count) return UNINITIALIZED;
    is_legacy = !sysman_pid && atoi(getenv("ZES_ENABLE_SYSMAN") ?: "0");
    const char *hierarchy = getenv("ZE_FLAT_DEVICE_HIERARCHY") ?: "";
    int is_combined = !strcmp(hierarchy, "COMBINED"), is_pvc = gpus[0].speed >> 4 == 0xbd || atoi(option("flat_by_default", "0"));
    int is_flat = is_combined || !strcmp(hierarchy, "FLAT") || (is_pvc && strcmp(hierarchy, "COMPOSITE"));
    int kept = 0;
    for (int i = 0; i < card_count; i++)
        if (!gpus[cards[i].first].lost || atoi(option("core_lists_lost", "0"))) sorted[kept++] = &cards[i];
    card_count = kept;
    qsort(sorted, card_count, sizeof *sorted, compare);
    unsigned enabled[MAX_GPUS] = {0};
    if (*mask && strcmp(mask, "default")) apply_mask(enabled, is_flat);
    else for (int i = 0; i < card_count; i++) enabled[i] = (1 << sorted[i]->tiles) - 1;
    for (int i = 0; i < card_count; i++) {
        /* A card that is left one tile is a root device, and has the card's UUID. */
        int splits = is_flat && sorted[i]->tiles > 1 && (is_combined || __builtin_popcount(enabled[i]) > 1);
        if (enabled[i] && !splits) devices[device_count++] = (Device){sorted[i], enabled[i], 0};
        for (int tile = 0; splits && tile < sorted[i]->tiles; tile++)
            if (enabled[i] >> tile & 1) devices[device_count++] = (Device){sorted[i], 1 << tile, 1};
    }
    return device_count ? 0 : UNINITIALIZED;
}

int zeDriverGet(uint32_t *count, void **handles) { return hand_out(count, handles, driver, !!device_count, 0); }
int zeDeviceGet(void *_, uint32_t *count, void **handles) { return hand_out(count, handles, devices, device_count, sizeof(Device)); }
static int no_extensions(void *_, uint32_t *count, void *extensions) { return *count = 0; }
static int no_properties(void *_, void *properties) { return 0; }
static int create_context(void *_, void *description, void **context) { return *context = driver, 0; }

/* The set of tiles goes where the clock rate would, so that a test can tell which it got. */
static int device_properties(Device *device, void *properties) {
    describe(properties, device);
    AT(int, properties, 36) = device->tiles;
    return 0;
}

/* Only their number is ever asked for. */
static int sub_devices(Device *device, uint32_t *count, void **handles) {
    int tiles = __builtin_popcount(device->tiles);
    return *count = tiles > 1 ? tiles : 0, 0;
}

/* getPercentOfGlobalMemoryAvailable, in drm_memory_manager.cpp. */
static uint64_t advertised(Device *device) {
    return 0.95 * gpus[device->card->first].total * __builtin_popcount(device->tiles);
}

static int memory_properties(Device *device, uint32_t *count, void *properties) {
    *count = 1;
    if (!properties) return 0;
    NEED(properties, 0x7);
    AT(uint64_t, properties, 32) = advertised(device);
    return 0;
}

/* A device of several tiles spreads each allocation evenly over them. */
static int allocate(void *context, void *description, size_t size, size_t alignment, Device *device, void **block) {
    if (size > advertised(device)) return UNSUPPORTED_SIZE;
    for (int tile = 0; tile < device->card->tiles; tile++)
        if (device->tiles >> tile & 1 && !charge(device->card->first + tile, size / __builtin_popcount(device->tiles)))
            return OUT_OF_MEMORY;
    return *block = driver, 0;
}

/* Sysman. It lists cards as they were found, and knows neither the mask nor the order. */

#ifndef OLD_LOADER
int zesInit(int flags) {
    discover();
    note("zesInit", -1);
    hang_if("zesInit");
    OPTIONAL("zesInit");
    if (is_legacy || !card_count) return UNINITIALIZED;
    for (int i = 0; i < card_count; i++) sysman_devices[i].card = &cards[i];
    sysman_pid = getpid();
    return 0;
}

int zesDriverGet(uint32_t *count, void **handles) { return sysman_pid ? hand_out(count, handles, driver + 8, 1, 0) : UNINITIALIZED; }
int zesDeviceGet(void *_, uint32_t *count, void **handles) {
    int listed = atoi(option("sysman_lists_none", "0")) ? 0 : card_count;
    return strtol(option("list_error", "0"), 0, 0) ?: hand_out(count, handles, sysman_devices, listed, sizeof(Device));
}
#endif

int zesDeviceGetProperties(Device *device, void *properties) {
    OPTIONAL("device_properties");
    if (!sysman_pid && !is_legacy) return UNINITIALIZED;
    NEED(properties, 0x1);
    if (gpus[device->card->first].lost) return LOST;
    AT(int, properties, 384) = device->card->tiles > 1 ? device->card->tiles : 0;
    for (int field = 0; field < 6; field++) strncpy(&AT(char, properties, 388 + 64 * field), "unknown", 64);
    if (atoi(option("only_model_name", "0"))) strcpy(&AT(char, properties, 580), gpus[device->card->first].name);
    else describe(&AT(char, properties, 16), device);
    strcpy(&AT(char, properties, 708), option("driver", "I915_25.2.29"));
    for (void *next = AT(void *, properties, 8); next; next = AT(void *, next, 8))
        if (AT(int, next, 0) == 0x2d) {
            write_uuid(&AT(char, next, 16), device->card, 0);
            AT(int, next, 32) = 1;
            AT(int, next, 36) |= gpus[device->card->first].unified;
        }
    return 0;
}

int zesDevicePciGetProperties(Device *device, void *properties) {
    OPTIONAL("pci");
    NEED(properties, 0x2);
    memset(&AT(char, properties, 16), 0, 40);
    AT(int, properties, 20) = gpus[device->card->first].bus;
    return 0;
}

int zesDeviceEnumMemoryModules(Device *device, uint32_t *count, void **handles) {
    OPTIONAL("modules");
    return hand_out(count, handles, &gpus[device->card->first], device->card->tiles, sizeof(Gpu));
}

int zesMemoryGetProperties(Gpu *tile, void *properties) {
    OPTIONAL("module_properties");
    NEED(properties, 0xb);
    Card *card = cards;
    while (&gpus[card->first + card->tiles] <= tile) card++;
    AT(char, properties, 20) = card->tiles > 1;
    AT(int, properties, 24) = tile - &gpus[card->first];
    AT(int, properties, 28) = !tile->unified;
    AT(uint64_t, properties, 32) = 0; /* the physical size, which upstream kernels don't give */
    AT(uint64_t, properties, 40) = -1;
    return 0;
}

int zesMemoryGetState(Gpu *tile, void *state) {
    NEED(state, 0x1e);
    hang_if("zesMemoryGetState");
    /* i915_drm.h: without CAP_PERFMON, unallocated_size always equals probed_size. */
    AT(uint64_t, state, 24) = atoi(option("unprivileged", "0")) ? tile->total : free_bytes(tile - gpus);
    AT(uint64_t, state, 32) = tile->total;
    return 0;
}

/* A process's bytes are those of the whole card. */
int zesDeviceProcessesGetState(Device *device, uint32_t *count, char *states) {
    OPTIONAL("processes");
    int pids[256], found = 0, length = 0;
    uint64_t bytes[256];
    for (int tile = 0; tile < device->card->tiles; tile++)
        found += holders(device->card->first + tile, pids + found, bytes + found, 256 - found);
    for (int i = 0; i < found; i++) {
        int place = 0;
        while (place < length && pids[place] != pids[i]) place++;
        if (place < length) bytes[place] += bytes[i];
        else pids[length] = pids[i], bytes[length++] = bytes[i];
    }
    for (int i = 0; states && i < length && i < *count; i++) {
        AT(int, states + 48 * i, 16) = pids[i];
        AT(uint64_t, states + 48 * i, 24) = bytes[i];
    }
    int is_short = *count && *count < length;
    *count = length;
    return is_short ? INVALID_SIZE : 0;
}

/* The tables of functions. The loader refuses a driver that lacks any of the older ones. */

#ifndef OLD_LOADER
#define TABLE(name, ...) int name##ProcAddrTable(int version, void **t) { __VA_ARGS__; return 0; }
TABLE(zeGetGlobal, t[0] = zeInit)
TABLE(zeGetDriver, t[0] = zeDriverGet, t[2] = no_properties, t[4] = no_extensions)
TABLE(zeGetDevice, t[0] = zeDeviceGet, t[1] = sub_devices, t[2] = device_properties, t[6] = memory_properties)
TABLE(zeGetContext, t[0] = create_context)
TABLE(zeGetMem, t[1] = allocate)
TABLE(zesGetGlobal, t[0] = zesInit)
TABLE(zesGetDriver, t[2] = zesDriverGet)
TABLE(zesGetDevice, t[0] = zesDeviceGetProperties, t[3] = zesDeviceProcessesGetState, t[4] = zesDevicePciGetProperties,
      t[16] = zesDeviceEnumMemoryModules, t[29] = zesDeviceGet)
TABLE(zesGetMemory, t[0] = zesMemoryGetProperties, t[1] = zesMemoryGetState)
TABLE(zeGetCommandQueue) TABLE(zeGetCommandList) TABLE(zeGetEvent) TABLE(zeGetEventPool) TABLE(zeGetFence)
TABLE(zeGetImage) TABLE(zeGetKernel) TABLE(zeGetModule) TABLE(zeGetModuleBuildLog) TABLE(zeGetPhysicalMem)
TABLE(zeGetSampler) TABLE(zeGetVirtualMem) TABLE(zesGetDiagnostics) TABLE(zesGetEngine) TABLE(zesGetFabricPort)
TABLE(zesGetFan) TABLE(zesGetFirmware) TABLE(zesGetFrequency) TABLE(zesGetLed) TABLE(zesGetPerformanceFactor)
TABLE(zesGetPower) TABLE(zesGetPsu) TABLE(zesGetRas) TABLE(zesGetScheduler) TABLE(zesGetStandby)
TABLE(zesGetTemperature) TABLE(zetGetDevice) TABLE(zetGetContext) TABLE(zetGetCommandList) TABLE(zetGetKernel)
TABLE(zetGetModule) TABLE(zetGetDebug) TABLE(zetGetMetric) TABLE(zetGetMetricGroup) TABLE(zetGetMetricQuery)
TABLE(zetGetMetricQueryPool) TABLE(zetGetMetricStreamer) TABLE(zetGetTracerExp)
#endif
