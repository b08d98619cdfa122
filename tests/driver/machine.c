#include "machine.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#define SLOTS 1024

typedef struct {
    int length;
    struct { int pid, gpu; uint64_t bytes, unlisted; } slots[SLOTS];
} Ledger;

Gpu gpus[MAX_GPUS];
int gpu_count;
static char folder[2048], names[16][32], values[16][128];
static int option_count;
static Ledger *ledger;

static const char *path(const char *name) {
    static __thread char text[2100];
    snprintf(text, sizeof text, "%s/%s", folder, name);
    return text;
}

void load_machine(void) {
    if (ledger) return;
    /* When Hydra runs several nodes on one host, each has a folder of its own. */
    const char *root = getenv("STANDIN_DIR"), *node = getenv("PMI_HOSTNAME");
    snprintf(folder, sizeof folder, "%s/%s", root, node ? node : "");
    if (access(folder, F_OK)) snprintf(folder, sizeof folder, "%s", root);

    FILE *file = fopen(path("gpus"), "r");
    for (Gpu *g = gpus; fscanf(file, "%63s %lu %lu %lu %lu %d %d %d %d %d %d %d %d %d %63[^\n]", g->uuid,
                               &g->total, &g->reserved, &g->used, &g->cpus, &g->bus, &g->speed,
                               &g->lost, &g->exclusive, &g->unified, &g->mig, &g->card,
                               &g->memory, &g->numa, g->name) == 15;
         g++)
        gpu_count++;
    fclose(file);
    file = fopen(path("options"), "r");
    while (fscanf(file, "%31s %127s", names[option_count], values[option_count]) == 2) option_count++;
    fclose(file);

    int fd = open(path("ledger"), O_RDWR | O_CREAT, 0666);
    if (ftruncate(fd, sizeof *ledger)) abort();
    ledger = mmap(0, sizeof *ledger, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
}

const char *option(const char *name, const char *otherwise) {
    for (int i = 0; i < option_count; i++)
        if (!strcmp(names[i], name)) return values[i];
    return otherwise;
}

void hang_if(const char *call) {
    while (!strcmp(option("hang_in", ""), call)) pause();
}

void note(const char *call, int gpu) {
    int fd = open(path("log"), O_WRONLY | O_APPEND | O_CREAT, 0666);
    dprintf(fd, "%d %s %d\n", getpid(), call, gpu);
    close(fd);
}

/* A driver takes back a process's memory as it ends, without waiting for its parent to reap it. */
static int is_alive(int pid) {
    struct pollfd end = {syscall(SYS_pidfd_open, pid, 0), POLLIN};
    if (end.fd < 0) return !kill(pid, 0);
    int has_ended = poll(&end, 1, 0);
    close(end.fd);
    return !has_ended;
}

int holders(int gpu, int *pids, uint64_t *bytes, int most) {
    int found = 0;
    for (int i = 0; i < ledger->length && found < most; i++)
        if (ledger->slots[i].gpu == gpu && ledger->slots[i].bytes && is_alive(ledger->slots[i].pid)) {
            pids[found] = ledger->slots[i].pid;
            bytes[found++] = ledger->slots[i].bytes;
        }
    return found;
}

uint64_t free_bytes(int gpu) {
    uint64_t left = gpus[gpu].total - gpus[gpu].reserved - gpus[gpu].used;
    for (int i = 0; i < ledger->length; i++)
        if (gpus[ledger->slots[i].gpu].memory == gpus[gpu].memory && is_alive(ledger->slots[i].pid))
            left -= ledger->slots[i].bytes + ledger->slots[i].unlisted;
    return left;
}

static int own_slot(int gpu) {
    int i = 0;
    while (i < ledger->length && (ledger->slots[i].pid != getpid() || ledger->slots[i].gpu != gpu)) i++;
    if (i == SLOTS) abort();
    return i;
}

uint64_t room(int gpu) {
    uint64_t cap = atoll(option("mps_cap_mib", "0")) << 20, free = free_bytes(gpu);
    if (!cap) return free;
    uint64_t left = cap - ledger->slots[own_slot(gpu)].bytes;
    return left < free ? left : free;
}

int claim(int gpu) {
    char name[32];
    snprintf(name, sizeof name, "claim%d", gpu);
    return !lockf(open(path(name), O_RDWR | O_CREAT, 0666), F_TLOCK, 0);
}

int charge(int gpu, int64_t bytes) { return charge_partly(gpu, bytes, 0); }

int charge_partly(int gpu, int64_t bytes, int64_t unlisted) {
    int lock = open(path("ledger"), O_RDWR);
    flock(lock, LOCK_EX);
    /* cuda.h, on cuMemGetInfo: not all that is reported free can be allocated. */
    uint64_t withheld = atoll(option("withheld_mib", "33")) << 20;
    int fits = bytes <= 0 || bytes + unlisted + withheld <= room(gpu);
    if (fits) {
        int i = own_slot(gpu);
        ledger->slots[i].pid = getpid();
        ledger->slots[i].gpu = gpu;
        ledger->slots[i].bytes += bytes;
        ledger->slots[i].unlisted += unlisted;
        if (i == ledger->length) ledger->length++;
    }
    close(lock);
    return fits;
}
