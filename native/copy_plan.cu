/* Executes a copy plan in one launch. kvcache/cuda/kernels.py checks the bounds and builds the table.
 *
 * Each fragment is cut into tiles, and a warp copies one tile at a time, so a plan of one huge fragment and a
 * plan of thousands of small ones both fill the grid. Threads share nothing and never synchronize. There is
 * no #include, so NVRTC needs no headers, and the tests can run this file on a CPU.
 */

typedef long long i64;
typedef unsigned long long u64;

#define WARP_LANES 32

template <typename Word>
__device__ void copy_words(const char *from, char *to, int num_bytes, int lane) {
    const Word *__restrict__ src = reinterpret_cast<const Word *>(from);
    Word *__restrict__ dst = reinterpret_cast<Word *>(to);
    const int count = num_bytes / (int)sizeof(Word);
    int n = lane;
    /* A read of host memory takes a microsecond or more, so each thread has several in flight. */
    for (; n + 3 * WARP_LANES < count; n += 4 * WARP_LANES) {
        const Word a = src[n], b = src[n + WARP_LANES], c = src[n + 2 * WARP_LANES], d = src[n + 3 * WARP_LANES];
        dst[n] = a, dst[n + WARP_LANES] = b, dst[n + 2 * WARP_LANES] = c, dst[n + 3 * WARP_LANES] = d;
    }
    for (; n < count; n += WARP_LANES) dst[n] = src[n];
}

/* `from` and `to` are equally far from a multiple of the word's size, so one head of bytes aligns both. */
template <typename Word>
__device__ void copy_tile(const char *from, char *to, int num_bytes, int lane) {
    const int gap = (int)((0 - (u64)to) % sizeof(Word));
    const int head = gap < num_bytes ? gap : num_bytes;
    const int tail = num_bytes - (num_bytes - head) % (int)sizeof(Word);
    copy_words<uchar1>(from, to, head, lane);
    copy_words<Word>(from + head, to + head, tail - head, lane);
    copy_words<uchar1>(from + tail, to + tail, num_bytes - tail, lane);
}

/* The table has four rows of `count`: source offset, destination offset, length, and the number of tiles up to
 * the end of that fragment. It may hold many plans. This one is the fragments from `first` up to `stop`, of which
 * there is at least one. A block is a whole number of warps. */
extern "C" __global__ void copy_plan(const char *src, char *dst, const i64 *__restrict__ table, i64 count, i64 first,
                                     i64 stop, i64 tile_bytes) {
    const i64 *src_offsets = table, *dst_offsets = table + count;
    const i64 *lengths = table + 2 * count, *tile_ends = table + 3 * count;
    const i64 first_tile = first ? tile_ends[first - 1] : 0, stop_tile = tile_ends[stop - 1];
    const i64 warp = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / WARP_LANES;
    const i64 num_warps = (i64)gridDim.x * blockDim.x / WARP_LANES;
    const int lane = threadIdx.x % WARP_LANES;

    i64 fragment = first;
    for (i64 tile = first_tile + warp; tile < stop_tile; tile += num_warps) {
        /* The first fragment that ends after this tile. A warp's tiles only go up, so it is not an earlier one. */
        for (i64 last = stop - 1; fragment < last;) {
            const i64 middle = (fragment + last) / 2;
            if (tile_ends[middle] > tile) last = middle;
            else fragment = middle + 1;
        }
        const i64 start = (tile - (fragment ? tile_ends[fragment - 1] : 0)) * tile_bytes;
        const i64 left = lengths[fragment] - start;
        const int num_bytes = (int)(left < tile_bytes ? left : tile_bytes);
        const char *from = src + src_offsets[fragment] + start;
        char *to = dst + dst_offsets[fragment] + start;

        const u64 skew = (u64)from ^ (u64)to;
        if (skew % sizeof(uint4) == 0) copy_tile<uint4>(from, to, num_bytes, lane);
        else if (skew % sizeof(uint1) == 0) copy_tile<uint1>(from, to, num_bytes, lane);
        else copy_words<uchar1>(from, to, num_bytes, lane);
    }
}
