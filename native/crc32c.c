/* CRC32C (Castagnoli) of a list of fragments.

   The register is linear in its input: after A and then B, it is the register after A times x^(8 len(B)), plus
   what B alone leaves in a zeroed register. That lets lanes and threads work apart and be joined afterwards. */
#include <string.h>

#include "kvfence.h"

#if defined(KVF_X86)
#include <nmmintrin.h>
#define HARDWARE __attribute__((target("sse4.2")))
#define HAS_HARDWARE() (__builtin_cpu_init(), __builtin_cpu_supports("sse4.2"))
#define CRC_WORD _mm_crc32_u64
#elif defined(KVF_ARM)
#include <sys/auxv.h>
#define HARDWARE
#define HAS_HARDWARE() (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define CRC_WORD crc_word
/* Assembly, because compilers disagree on how one function may use an optional instruction. */
static inline uint32_t crc_word(uint32_t crc, uint64_t word) {
    __asm__(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word));
    return crc;
}
#endif

/* Polynomials are reflected: the top bit is x^0. */
#define POLYNOMIAL 0x82F63B78u
#define ONE 0x80000000u
#define LANE 336 /* three lanes cover nearly all of each KiB */

static uint32_t by_byte[8][256]; /* [n][b]: the register after byte b and n zero bytes */
static uint32_t by_lane[4][256]; /* [n][b]: what b in the register's byte n becomes after a lane of zeros */

static uint32_t multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a; a <<= 1, b = (b >> 1) ^ (b & 1 ? POLYNOMIAL : 0))
        if (a & ONE) product ^= b;
    return product;
}

/* The factor that moves a register past `size` bytes. */
static uint32_t past(int64_t size) {
    uint32_t factor = ONE;
    for (uint32_t square = ONE >> 8; size; size >>= 1, square = multiply(square, square))
        if (size & 1) factor = multiply(factor, square);
    return factor;
}

static inline uint64_t load_word(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, 8);
#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    return word;
}

static uint32_t update_by_table(uint32_t crc, const uint8_t *bytes, int64_t size) {
    for (; size >= 8; bytes += 8, size -= 8) {
        uint64_t word = load_word(bytes) ^ crc;
        crc = 0;
        for (int n = 0; n < 8; n++) crc ^= by_byte[7 - n][(uint8_t)(word >> 8 * n)];
    }
    for (; size > 0; bytes++, size--) crc = (crc >> 8) ^ by_byte[0][(uint8_t)(crc ^ *bytes)];
    return crc;
}

#ifdef HARDWARE
static inline uint32_t past_lane(uint32_t crc) {
    uint32_t moved = 0;
    for (int n = 0; n < 4; n++) moved ^= by_lane[n][(uint8_t)(crc >> 8 * n)];
    return moved;
}

/* The instruction takes up to three cycles and one can start in each, so three lanes keep it busy. */
HARDWARE static uint32_t update_by_hardware(uint32_t crc, const uint8_t *bytes, int64_t size) {
    for (; size >= 3 * LANE; bytes += 3 * LANE, size -= 3 * LANE) {
        uint64_t a = crc, b = 0, c = 0;
        for (int at = 0; at < LANE; at += 8) {
            a = CRC_WORD(a, load_word(bytes + at));
            b = CRC_WORD(b, load_word(bytes + at + LANE));
            c = CRC_WORD(c, load_word(bytes + at + 2 * LANE));
            if (size >= 6 * LANE) __builtin_prefetch(bytes + 3 * LANE + 3 * at);
        }
        crc = past_lane(past_lane(a) ^ b) ^ c;
    }
    for (; size >= 8; bytes += 8, size -= 8) crc = CRC_WORD(crc, load_word(bytes));
    return update_by_table(crc, bytes, size);
}
#endif

static uint32_t (*update)(uint32_t crc, const uint8_t *bytes, int64_t size) = update_by_table;

__attribute__((constructor)) static void prepare(void) {
    uint32_t lane = past(LANE);
    for (int n = 0; n < 8; n++) {
        uint32_t factor = past(n + 1);
        for (uint32_t byte = 0; byte < 256; byte++) {
            by_byte[n][byte] = multiply(byte, factor);
            if (n < 4) by_lane[n][byte] = multiply(byte << 8 * n, lane);
        }
    }
#ifdef HARDWARE
    if (HAS_HARDWARE()) update = update_by_hardware;
#endif
}

struct checksum {
    const uint8_t *memory;
    const int64_t *offsets, *lengths;
    const struct parts *parts;
    uint32_t *registers;
};

static void checksum_part(void *job, int index) {
    const struct checksum *sum = job;
    uint32_t crc = index == 0 ? UINT32_MAX : 0;
    for (struct part rest = sum->parts->part[index]; rest.size > 0;) {
        struct part piece = take_piece(&rest, sum->lengths);
        prefetch_next(sum->memory, sum->offsets, sum->lengths, rest);
        crc = update(crc, sum->memory + sum->offsets[piece.fragment] + piece.skip, piece.size);
    }
    sum->registers[index] = crc;
}

int64_t kvf_crc32c(const uint8_t *memory, int64_t size, const int64_t *offsets, const int64_t *lengths,
                   int64_t count) {
    int64_t total = kvf_measure(size, offsets, lengths, count);
    if (total <= 0) return total; /* the CRC of nothing is zero */
    struct parts parts;
    uint32_t registers[KVF_MAX_PARTS];
    split(&parts, lengths, total);
    run_parts(&parts, checksum_part, &(struct checksum){memory, offsets, lengths, &parts, registers});
    uint32_t crc = registers[0];
    for (int i = 1; i < parts.count; i++) crc = multiply(crc, past(parts.part[i].size)) ^ registers[i];
    return (uint32_t)~crc;
}

int64_t kvf_crc32c_each(const uint8_t *memory, int64_t size, const int64_t *offsets, const int64_t *lengths,
                        int64_t count, uint32_t *out) {
    int64_t total = kvf_measure(size, offsets, lengths, count);
    for (int64_t i = 0; total > 0 && i < count; i++) out[i] = ~update(UINT32_MAX, memory + offsets[i], lengths[i]);
    return total;
}
