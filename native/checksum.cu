/* The CRC32C of a list of fragments in one launch: the same number as crc32c.c gives.
 *
 * The register is linear in its input. So each thread takes one span of the bytes, however it falls across the
 * fragments, moves its register past all the bytes that follow, and adds it to the result. Like copy_plan.cu, this
 * has no #include and no barrier, so the tests can run it on a CPU.
 */

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;

/* Polynomials are reflected: the top bit is x^0. */
#define POLYNOMIAL 0x82F63B78u
#define ONE 0x80000000u

__host__ __device__ constexpr u32 multiply(u32 a, u32 b) {
    u32 product = 0;
    for (; a; a <<= 1, b = (b >> 1) ^ (b & 1 ? POLYNOMIAL : 0))
        if (a & ONE) product ^= b;
    return product;
}

struct Factors {
    u32 past[63];        /* [n]: moves a register past 2^n bytes */
    u32 by_byte[4][256]; /* [n][b]: the register after byte b and n zero bytes */
};

__host__ __device__ constexpr Factors make_factors() {
    Factors made = {};
    made.past[0] = ONE >> 8;
    for (int n = 1; n < 63; n++) made.past[n] = multiply(made.past[n - 1], made.past[n - 1]);
    for (u32 byte = 0; byte < 256; byte++) {
        u32 crc = byte;
        for (int n = 0; n < 4; n++) made.by_byte[n][byte] = crc = multiply(made.past[0], crc);
    }
    return made;
}

__device__ constexpr Factors factors = make_factors();

__device__ u32 add_byte(u32 crc, unsigned char byte) { return (crc >> 8) ^ factors.by_byte[0][(crc ^ byte) & 255]; }

__device__ u32 add_word(u32 crc, u32 word) {
    word ^= crc;
    return factors.by_byte[3][word & 255] ^ factors.by_byte[2][word >> 8 & 255] ^
           factors.by_byte[1][word >> 16 & 255] ^ factors.by_byte[0][word >> 24];
}

__device__ u32 add_bytes(u32 crc, const unsigned char *bytes, i64 size) {
    for (; size > 0 && (u64)bytes % sizeof(uint4); size--) crc = add_byte(crc, *bytes++);
    for (; size >= (i64)sizeof(uint4); size -= sizeof(uint4), bytes += sizeof(uint4)) {
        const uint4 words = *reinterpret_cast<const uint4 *>(bytes);
        crc = add_word(add_word(add_word(add_word(crc, words.x), words.y), words.z), words.w);
    }
    for (; size > 0; size--) crc = add_byte(crc, *bytes++);
    return crc;
}

/* The table is the result, which starts as zero, and then two rows of `count`: each fragment's offset, and the
 * number of bytes up to its end. The grid has a thread for each `span` bytes of the `total`. */
extern "C" __global__ void checksum(const unsigned char *memory, i64 *table, i64 count, i64 total, i64 span) {
    const i64 *offsets = table + 1, *ends = offsets + count;
    const i64 start = ((i64)blockIdx.x * blockDim.x + threadIdx.x) * span;
    if (start >= total) return;
    const i64 stop = total - start < span ? total : start + span;

    i64 fragment = 0;
    for (i64 last = count - 1; fragment < last;) {
        const i64 middle = (fragment + last) / 2;
        if (ends[middle] > start) last = middle;
        else fragment = middle + 1;
    }
    u32 crc = start ? 0 : ~0u;
    for (i64 at = start; at < stop; fragment++) {
        const i64 end = ends[fragment] < stop ? ends[fragment] : stop;
        crc = add_bytes(crc, memory + offsets[fragment] + (at - (fragment ? ends[fragment - 1] : 0)), end - at);
        at = end;
    }
    for (i64 n = 0, left = total - stop; left; n++, left >>= 1)
        if (left & 1) crc = multiply(crc, factors.past[n]);
    atomicXor(reinterpret_cast<u32 *>(table), start ? crc : ~crc);
}
