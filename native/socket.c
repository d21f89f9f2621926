/* Moving fragments through a stream socket, straight from and into their memory. */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include "kvfence.h"

/* The kernel reads every vector on each call, however little the socket then takes. So there are more than a few
   only when they are small. */
#define FEW_VECTORS 64
#define MAX_VECTORS 1024
#define MIN_CALL_BYTES (256 << 10)
#define MAX_CALL_BYTES (4 << 20)

/* No call sleeps while it has the memory. The only wait is in poll, which `stop_fd` or a shutdown ends. */
static int64_t move(int fd, short direction, int stop_fd, struct iovec head, uint8_t *memory, int64_t size,
                    const int64_t *offsets, const int64_t *lengths, int64_t count) {
    int64_t total = kvf_measure(size, offsets, lengths, count), moved = 0, fragment = 0, skip = 0;
    if (total < 0) return KVF_OUT_OF_BOUNDS;
    for (int64_t left = total; left > 0 || head.iov_len > 0;) {
        struct iovec vectors[MAX_VECTORS];
        struct msghdr message = {.msg_iov = vectors};
        if (head.iov_len > 0) vectors[message.msg_iovlen++] = head;
        while (left > 0 && skip >= lengths[fragment]) skip -= lengths[fragment++];
        struct part rest = {fragment, skip, left < MAX_CALL_BYTES ? left : MAX_CALL_BYTES};
        int64_t most = rest.size;
        while (rest.size > 0 && message.msg_iovlen < (most - rest.size < MIN_CALL_BYTES ? MAX_VECTORS : FEW_VECTORS)) {
            struct part piece = take_piece(&rest, lengths);
            vectors[message.msg_iovlen++] = (struct iovec){memory + offsets[piece.fragment] + piece.skip, piece.size};
        }

        int64_t done = direction == POLLOUT ? sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                                            : recvmsg(fd, &message, MSG_DONTWAIT);
        if (done == 0) return -ECONNRESET;
        if (done < 0 && errno != EAGAIN && errno != EINTR) return -errno;
        if (done > 0) {
            int64_t of_head = done < (int64_t)head.iov_len ? done : (int64_t)head.iov_len;
            if (of_head > 0) head = (struct iovec){(uint8_t *)head.iov_base + of_head, head.iov_len - of_head};
            moved += done, skip += done - of_head, left -= done - of_head;
            if (left == 0 && head.iov_len == 0) break;
        }

        struct pollfd ready[2] = {{.fd = fd, .events = direction}, {.fd = stop_fd, .events = POLLIN}};
        if (poll(ready, 2, -1) < 0 && errno != EINTR) return -errno;
        if (ready[1].revents) break;
    }
    return moved;
}

int64_t kvf_send(int fd, uint8_t *head, int64_t head_size, uint8_t *memory, int64_t size, const int64_t *offsets,
                 const int64_t *lengths, int64_t count) {
    return move(fd, POLLOUT, -1, (struct iovec){head, head_size}, memory, size, offsets, lengths, count);
}

int64_t kvf_receive(int fd, int stop_fd, uint8_t *memory, int64_t size, const int64_t *offsets,
                    const int64_t *lengths, int64_t count) {
    return move(fd, POLLIN, stop_fd, (struct iovec){0}, memory, size, offsets, lengths, count);
}
