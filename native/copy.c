/* Executing a copy plan. */
#include <stdatomic.h>
#include <string.h>

#include "kvfence.h"

#ifdef KVF_X86
#include <emmintrin.h>
#endif

#define MIN_STREAMED_PLAN (4 << 20) /* a smaller copy is better left in the cache for its reader */
#define MIN_STREAMED_PIECE 256

struct copy {
    const uint8_t *src;
    uint8_t *dst;
    const int64_t *src_offsets, *dst_offsets, *lengths;
    const struct parts *parts;
};

/* A streaming store does not first read the line that it overwrites. Other processors get their C library's copy. */
static inline void stream(uint8_t *dst, const uint8_t *src, size_t size) {
#ifdef KVF_X86
    size_t head = -(uintptr_t)dst % KVF_LINE;
    if (head) memmove(dst, src, head);
    dst += head, src += head, size -= head;
    for (; size >= KVF_LINE; dst += KVF_LINE, src += KVF_LINE, size -= KVF_LINE) {
        __m128i line[4];
        for (int i = 0; i < 4; i++) line[i] = _mm_loadu_si128((const __m128i *)src + i);
        for (int i = 0; i < 4; i++) _mm_stream_si128((__m128i *)dst + i, line[i]);
    }
#endif
    if (size) memmove(dst, src, size);
}

static void copy_part(void *job, int index) {
    const struct copy copy = *(struct copy *)job;
    int streamed = copy.parts->total >= MIN_STREAMED_PLAN;
    for (struct part rest = copy.parts->part[index]; rest.size > 0;) {
        struct part piece = take_piece(&rest, copy.lengths);
        const uint8_t *src = copy.src + copy.src_offsets[piece.fragment] + piece.skip;
        uint8_t *dst = copy.dst + copy.dst_offsets[piece.fragment] + piece.skip;
        prefetch_next(copy.src, copy.src_offsets, copy.lengths, rest);
        if (streamed && piece.size >= MIN_STREAMED_PIECE)
            stream(dst, src, piece.size);
        else
            memmove(dst, src, piece.size);
    }
    /* The store that announces this copy must not overtake it. Streaming stores need a fence of their own,
       on the thread that made them. */
#ifdef KVF_X86
    _mm_sfence();
#endif
    atomic_thread_fence(memory_order_seq_cst);
}

int64_t kvf_copy(const uint8_t *src, int64_t src_size, const int64_t *src_offsets, uint8_t *dst, int64_t dst_size,
                 const int64_t *dst_offsets, const int64_t *lengths, int64_t count) {
    int64_t total = kvf_measure(src_size, src_offsets, lengths, count);
    if (total < 0 || kvf_measure(dst_size, dst_offsets, lengths, count) < 0) return KVF_OUT_OF_BOUNDS;
    struct parts parts;
    split(&parts, lengths, total);
    run_parts(&parts, copy_part, &(struct copy){src, dst, src_offsets, dst_offsets, lengths, &parts});
    return 0;
}
