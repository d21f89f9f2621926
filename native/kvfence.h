/* The host library. kvcache/native.py loads it with ctypes, so nothing here needs Python's headers or the GIL. */
#ifndef KVFENCE_H
#define KVFENCE_H

#include <stdint.h>

#define KVF_EXPORT __attribute__((visibility("default")))

/* Defining KVF_PORTABLE builds the code for an unknown processor, so that it can be tested on a known one. */
#if defined(__x86_64__) && !defined(KVF_PORTABLE)
#define KVF_X86 1
#elif defined(__aarch64__) && defined(__linux__) && !defined(KVF_PORTABLE)
#define KVF_ARM 1
#endif

/* Each returns KVF_OUT_OF_BOUNDS, before any byte moves, if a fragment is not within its memory. */
#define KVF_OUT_OF_BOUNDS INT64_MIN

/* The fragments' total length. */
KVF_EXPORT int64_t kvf_measure(int64_t size, const int64_t *offsets, const int64_t *lengths, int64_t count);

/* Zero, once the bytes are visible to every processor. */
KVF_EXPORT int64_t kvf_copy(const uint8_t *src, int64_t src_size, const int64_t *src_offsets, uint8_t *dst,
                            int64_t dst_size, const int64_t *dst_offsets, const int64_t *lengths, int64_t count);

/* The CRC32C of the fragments' bytes in order. */
KVF_EXPORT int64_t kvf_crc32c(const uint8_t *memory, int64_t size, const int64_t *offsets, const int64_t *lengths,
                              int64_t count);

/* The CRC32C of each fragment by itself, into a zeroed `out`. Returns their total length. */
KVF_EXPORT int64_t kvf_crc32c_each(const uint8_t *memory, int64_t size, const int64_t *offsets, const int64_t *lengths,
                                   int64_t count, uint32_t *out);

/* Sends `head` and then the fragments. The bytes sent, or minus errno. */
KVF_EXPORT int64_t kvf_send(int fd, uint8_t *head, int64_t head_size, uint8_t *memory, int64_t size,
                            const int64_t *offsets, const int64_t *lengths, int64_t count);

/* Fills the fragments, stopping short once `stop_fd` is readable. The bytes received, or minus errno. */
KVF_EXPORT int64_t kvf_receive(int fd, int stop_fd, uint8_t *memory, int64_t size, const int64_t *offsets,
                               const int64_t *lengths, int64_t count);

#define KVF_LINE 64
#define KVF_MAX_PARTS 128

/* `size` bytes of a list of fragments, starting `skip` bytes into one of them. */
struct part {
    int64_t fragment, skip, size;
};

struct parts {
    int count;
    int64_t total;
    struct part part[KVF_MAX_PARTS];
};

/* Cuts by bytes, so that one huge fragment is shared out too. */
void split(struct parts *parts, const int64_t *lengths, int64_t total);

/* Calls `work` once for each part, on several threads if there are enough bytes, and waits for all of them. */
void run_parts(const struct parts *parts, void (*work)(void *job, int index), void *job);

/* Takes the part's next piece of a single fragment, as a part of its own. */
static inline struct part take_piece(struct part *rest, const int64_t *lengths) {
    struct part piece = {rest->fragment, rest->skip, lengths[rest->fragment] - rest->skip};
    if (piece.size > rest->size) piece.size = rest->size;
    *rest = (struct part){rest->fragment + 1, 0, rest->size - piece.size};
    return piece;
}

/* The hardware cannot guess where the next fragment starts. Inlined, or the compiler drops it as having no effect. */
__attribute__((always_inline)) static inline void prefetch_next(const uint8_t *memory, const int64_t *offsets,
                                                                const int64_t *lengths, struct part rest) {
    if (rest.size == 0) return;
    for (int64_t at = 0; at < 8 * KVF_LINE && at < lengths[rest.fragment]; at += KVF_LINE)
        __builtin_prefetch(memory + offsets[rest.fragment] + at);
}

#endif
