// Runs the kernels on a CPU, one CUDA thread after another. Their threads never wait for each other, so that is one
// of the orders a GPU may choose. The word types count their stores, and the accesses that a GPU would fault on.
#include <chrono>
#include <cstdint>
#include <cstring>
#include <thread>

extern "C" {
long long stores_by_width[17], misaligned;
}

template <int Width>
struct Aligned {
    static void load(void *to, const void *from) {
        misaligned += (uintptr_t)from % Width != 0;
        memcpy(to, from, Width);
    }
    static void store(void *to, const void *from) {
        stores_by_width[Width]++;
        misaligned += (uintptr_t)to % Width != 0;
        load(to, from);
    }
};

#define WORD(Name, Width, members)                                          \
    struct alignas(Width) Name {                                            \
        members;                                                            \
        Name(const Name &from) { Aligned<Width>::load(this, opaque(&from)); } \
        void operator=(const Name &from) { Aligned<Width>::store(opaque(this), opaque(&from)); } \
    }

// The compiler would otherwise take the alignment on trust.
static void *opaque(const void *pointer) {
    void *volatile hidden = const_cast<void *>(pointer);
    return hidden;
}

#define FOUR_WORDS unsigned x, y, z, w
WORD(uchar1, 1, unsigned char x);
WORD(uint1, 4, unsigned x);
WORD(uint4, 16, FOUR_WORDS);

static thread_local struct { unsigned x; } gridDim, blockDim, blockIdx, threadIdx;
static void atomicXor(unsigned *word, unsigned value) { *word ^= value; }
static void atomicMin(long long *word, long long value) { *word = value < *word ? value : *word; }
static void __nanosleep(unsigned) { std::this_thread::sleep_for(std::chrono::microseconds(200)); }
static long long clock64() { return 2 * std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

#define __global__
#define __device__
#define __host__
#include "../../native/checksum.cu"
#include "../../native/copy_plan.cu"
#include "../../stress/testbed.cu"

// `a` is the number of blocks, the threads of a block, and then the kernel's arguments.
#define LAUNCHER(name, ...)                                                                    \
    extern "C" void launch_##name(const i64 *a) {                                              \
        gridDim.x = a[0], blockDim.x = a[1];                                                   \
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)                             \
            for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) name(__VA_ARGS__); \
    }

LAUNCHER(copy_plan, (char *)a[2], (char *)a[3], (i64 *)a[4], a[5], a[6], a[7], a[8])
LAUNCHER(checksum, (unsigned char *)a[2], (i64 *)a[3], a[4], a[5], a[6])
LAUNCHER(delay, (i64 *)a[2], a[3])
LAUNCHER(raise_flag, (i64 *)a[2])
LAUNCHER(stand_in, (u32 *)a[2], (i64 *)a[3], a[4], a[5], a[6], a[7])
