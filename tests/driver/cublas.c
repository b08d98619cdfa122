/* The cuBLAS calls that torch makes for a model. They compute nothing, like the runtime's kernels.
 * torch allocates their workspaces itself, so a whole training step takes what it would on a GPU. */
#include <stdlib.h>

#include "machine.h"

enum { SUCCESS = 0, EXECUTION_FAILED = 13 };

#define MAKES(name) int name(void **handle) { *handle = malloc(1); return SUCCESS; }
MAKES(cublasCreate_v2) MAKES(cublasLtMatmulDescCreate) MAKES(cublasLtMatmulPreferenceCreate)
MAKES(cublasLtMatrixLayoutCreate)

#define ENDS(name) int name(void *handle) { free(handle); return SUCCESS; }
ENDS(cublasDestroy_v2) ENDS(cublasLtMatmulDescDestroy) ENDS(cublasLtMatmulPreferenceDestroy)
ENDS(cublasLtMatrixLayoutDestroy)

#define SETS(name) int name(void) { return SUCCESS; }
SETS(cublasSetStream_v2) SETS(cublasSetWorkspace_v2) SETS(cublasSetMathMode)
SETS(cublasSetPointerMode_v2) SETS(cublasLtMatmulDescSetAttribute)
SETS(cublasLtMatmulPreferenceSetAttribute) SETS(cublasLtMatrixLayoutSetAttribute)

#define GETS(name) int name(void *handle, int *mode) { return *mode = 0; }
GETS(cublasGetMathMode) GETS(cublasGetPointerMode_v2)

#define COMPUTES(name) \
    int name(void) { return atoi(option("idle_kernels", "0")) ? SUCCESS : EXECUTION_FAILED; }
COMPUTES(cublasSgemm_v2) COMPUTES(cublasSgemmEx) COMPUTES(cublasSgemmStridedBatched)
COMPUTES(cublasDgemm_v2) COMPUTES(cublasDgemmStridedBatched) COMPUTES(cublasSgemv_v2)
COMPUTES(cublasGemmEx) COMPUTES(cublasGemmStridedBatchedEx) COMPUTES(cublasLtMatmul)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
    *found = 1;
    return SUCCESS;
}
