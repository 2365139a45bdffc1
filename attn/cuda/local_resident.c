#include "attn/cuda/local_resident.h"

#include <stdlib.h>

#include "attn/cuda/local_context.h"
#include "attn/cuda/resident.h"

cuda_resident *cuda_local_resident_create(void)
{
    return calloc(1, sizeof(cuda_resident));
}

void cuda_local_resident_destroy(cuda_local *local, cuda_resident *resident)
{
    if (!resident)
        return;
    fault ignored;
    CUstreamCaptureMode mode;
    if (cuda_local_enter(local, &mode, &ignored)) {
        cuda_resident_release(resident, cuda_local_gpu(local)->page_stream, &ignored);
        cuda_local_leave(mode, true, &ignored);
    }
    cuda_resident_free(resident);
    free(resident);
}
