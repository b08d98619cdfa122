/* The pretend hardware behind the stand-in libraries. STANDIN_DIR names a folder that holds
 * `gpus` and `options` (written by hardware.py), `ledger` (every process's memory) and `log`. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define HIDDEN __attribute__((visibility("hidden")))
#define MAX_GPUS 64

typedef struct {
    char uuid[64], name[64];
    uint64_t total, reserved, used, cpus;
    int bus, speed, lost, exclusive, unified, mig;
    int card; /* for a MIG slice its card's place in `gpus`, else -1 */
    int memory; /* the place of the device whose memory it uses: its own, or a MIG sibling's */
    int numa; /* the NUMA node that its memory is, or -1 */
} Gpu;

HIDDEN extern Gpu gpus[MAX_GPUS];
HIDDEN extern int gpu_count;

HIDDEN void load_machine(void);
HIDDEN const char *option(const char *name, const char *otherwise);
HIDDEN void hang_if(const char *call); /* never returns if the option `hang_in` names this call */
HIDDEN void note(const char *call, int gpu);
HIDDEN uint64_t free_bytes(int gpu);
HIDDEN int charge(int gpu, int64_t bytes); /* false if it doesn't fit. The last `withheld_mib` never does */
HIDDEN int charge_partly(int gpu, int64_t bytes, int64_t unlisted); /* the list of holders lacks `unlisted` */
HIDDEN uint64_t room(int gpu); /* what is free, under an MPS daemon's `mps_cap_mib` for each client */
HIDDEN int claim(int gpu); /* false if another live process has claimed it */
HIDDEN int holders(int gpu, int *pids, uint64_t *bytes, int most);
