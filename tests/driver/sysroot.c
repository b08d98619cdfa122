/* A stand-in for the kernel's files. With this preloaded, a path under /proc, /sys or /dev is
 * taken from the tree at STANDIN_ROOT wherever that tree has it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char *overlay(const char *path) {
    static __thread char moved[4096];
    const char *root = getenv("STANDIN_ROOT");
    if (!root || (strncmp(path, "/proc/", 6) && strncmp(path, "/sys/", 5) && strncmp(path, "/dev/", 5)))
        return path;
    snprintf(moved, sizeof moved, "%s%s", root, path);
    return syscall(SYS_faccessat, AT_FDCWD, moved, F_OK) ? path : moved;
}

#define OPEN(name) int name(const char *path, int flags, ...) { \
    va_list rest; \
    va_start(rest, flags); \
    int mode = va_arg(rest, int); \
    va_end(rest); \
    return syscall(SYS_openat, AT_FDCWD, overlay(path), flags, mode); \
}
OPEN(open)
OPEN(open64)
int access(const char *path, int mode) { return syscall(SYS_faccessat, AT_FDCWD, overlay(path), mode); }
void *opendir(const char *path) {
    return ((void *(*)(const char *))dlsym(RTLD_NEXT, "opendir"))(overlay(path));
}
int stat64(const char *path, struct stat64 *status) {
    return syscall(SYS_newfstatat, AT_FDCWD, overlay(path), status, 0);
}
int __xstat64(int version, const char *path, struct stat64 *status) { return stat64(path, status); }

/* A link into the tree, as in /proc/self/fd, reads as the path that it stands for. */
ssize_t readlink(const char *path, char *target, size_t size) {
    const char *root = getenv("STANDIN_ROOT");
    ssize_t length = syscall(SYS_readlinkat, AT_FDCWD, path, target, size), skip = root ? strlen(root) : 0;
    if (length <= skip || !skip || strncmp(target, root, skip)) return length;
    memmove(target, target + skip, length - skip);
    return length - skip;
}
