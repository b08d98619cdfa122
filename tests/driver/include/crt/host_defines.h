/* The toolkit's type headers include this one, which only the compiler's wheel ships. */
#define __device_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __attribute__((aligned(n)))
#define __host__
#define __device__
#define CUDARTAPI
