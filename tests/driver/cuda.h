/* State that the driver API (cuda.c) shares with the runtime API (runtime.c). */
#include "machine.h"

enum { OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, UNAVAILABLE = 46, NO_DEVICE = 100,
       INVALID_DEVICE = 101, NO_CONTEXT = 201, NO_KERNEL = 209, ASSERT = 710 };

HIDDEN extern int visible[MAX_GPUS], visible_count, broken;
HIDDEN extern __thread int current; /* the ordinal of this thread's context, or -1 */

HIDDEN void uuid_bytes(const Gpu *gpu, char *bytes);
int cuInit(unsigned flags);
int cuGetErrorName(int code, const char **text);
int cuDevicePrimaryCtxRetain(intptr_t *context, int ordinal);
