/* The testbed's kernels. Like those in native/, they have no #include and no barrier, so they also run on a CPU. */

typedef long long i64;
typedef unsigned int u32;

/* Holds back its stream until the flag, if there is one, is raised. The limit means that it cannot hang a GPU. */
extern "C" __global__ void delay(const volatile i64 *flag, i64 max_cycles) {
    const i64 start = clock64();
    while (!(flag && *flag) && clock64() - start < max_cycles) __nanosleep(500);
}

extern "C" __global__ void raise_flag(volatile i64 *flag) { *flag = 1; }

/* The stand-in model for one plane: it compares the positions before `start`, and writes those up to `stop`.
 * The table is the first wrong position, then a salt for each word of a token, a digest for each position, and the
 * sequence's pages. */
extern "C" __global__ void stand_in(u32 *plane, i64 *table, i64 num_words, i64 page_size, i64 start, i64 stop) {
    const i64 *salts = table + 1, *digests = salts + num_words, *pages = digests + stop;
    const i64 n = (i64)blockIdx.x * blockDim.x + threadIdx.x, position = n / num_words, word = n % num_words;
    if (position >= stop) return;
    u32 *kv = plane + (pages[position / page_size] * page_size + position % page_size) * num_words + word;
    const u32 expected = (u32)(digests[position] + salts[word]);
    if (position >= start) *kv = expected;
    else if (*kv != expected) atomicMin(table, position);
}
