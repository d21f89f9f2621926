// Runs native/copy_plan.cu on a CPU, one CUDA thread after another. The kernel's threads share nothing, so that is
// one of the orders a GPU may choose. Its word types count their stores, and those that a GPU would fault on.
#include <cstdint>
#include <cstring>

extern "C" {
long long stores_by_width[17], misaligned;
}

template <int Width>
struct Word {
    char bytes[Width];
    void operator=(const Word &from) {
        stores_by_width[Width]++;
        misaligned += ((uintptr_t)this | (uintptr_t)&from) % Width != 0;
        memcpy(bytes, from.bytes, Width);
    }
};
typedef Word<1> uchar1;
typedef Word<4> uint1;
typedef Word<16> uint4;

static thread_local struct { unsigned x; } gridDim, blockDim, blockIdx, threadIdx;
#define __global__
#define __device__
#include "../../native/copy_plan.cu"

extern "C" void launch(i64 num_blocks, i64 num_threads, char *src, char *dst, i64 *table, i64 count, i64 tile_bytes) {
    gridDim.x = num_blocks, blockDim.x = num_threads;
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) copy_plan(src, dst, table, count, tile_bytes);
}
