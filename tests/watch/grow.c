/* A program that knows nothing of rankmap, and takes 1 GiB after another until that fails. */
#include <stdio.h>
#include <unistd.h>

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cudaMalloc(void **, size_t);

int main(void) {
    void *context, *block;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 2;
    while (!cudaMalloc(&block, 1ul << 30)) usleep(700000);
    return 3;
}
