/* A ring in shared memory. The program never waits for room, and what it wrote outlives it. */
#include "tap.h"

#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { RING_START = 1 << 16, PAUSE_MICROSECONDS = 100 };
_Static_assert(sizeof(Shared) <= RING_START, "the ring follows the shared words");

static pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER;
static Shared *_Atomic shared;
static _Atomic bool tried, parent_has_gone;
static size_t ring_size;
static int socket_fd = -1;
static ino_t socket_inode;

/* A forked child makes a ring of its own. */
static void forget_channel(void) {
    pthread_mutex_init(&writing, NULL);
    shared = NULL;
    tried = parent_has_gone = false;
}

static bool send_descriptor(int descriptor) {
    union {
        struct cmsghdr header;
        char room[CMSG_SPACE(sizeof(int))];
    } control = {
        {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &descriptor, sizeof descriptor);
    struct msghdr message = {.msg_iov = &(struct iovec){"", 1},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    return sendmsg(socket_fd, &message, MSG_NOSIGNAL) == 1;
}

static void connect_to_parent(void) {
    /* The ring's size, whether whole tensors are wanted, and the name of an abstract socket. */
    int keeps_whole;
    const char *setting = getenv("LAYERDIFF_INTERNAL_TAP");
    struct sockaddr_un address = {AF_UNIX};
    if (!setting ||
        sscanf(setting, "%zu %d %100s", &ring_size, &keeps_whole, address.sun_path + 1) != 3)
        return;
    socklen_t length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address.sun_path + 1);
    size_t size = RING_START + ring_size;
    int memory = memfd_create("layerdiff", MFD_CLOEXEC);
    void *mapped = MAP_FAILED;
    struct stat status;
    socket_fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (!connect(socket_fd, (struct sockaddr *)&address, length) && !ftruncate(memory, size))
        mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    if (mapped != MAP_FAILED && !fstat(socket_fd, &status) && send_descriptor(memory)) {
        ((Shared *)mapped)->keeps_whole = keeps_whole;
        socket_inode = status.st_ino;
        shared = mapped;
        pthread_atfork(NULL, NULL, forget_channel);
    } else {
        fprintf(stderr,
                "layerdiff: Nothing is recorded: `layerdiff run` cannot be reached (%m).\n");
        if (mapped != MAP_FAILED) munmap(mapped, size);
        close(socket_fd);
    }
    close(memory);
}

Shared *channel(void) {
    if (!tried) {
        pthread_mutex_lock(&writing);
        if (!tried) connect_to_parent();
        tried = true;
        pthread_mutex_unlock(&writing);
    }
    return shared;
}

bool parent_is_alive(void) {
    /* The program may have closed the descriptor, and opened a file of its own under its number. */
    struct stat status;
    struct pollfd watched = {socket_fd, 0, 0};
    if (parent_has_gone) return false;
    if (!fstat(socket_fd, &status) && status.st_ino == socket_inode && poll(&watched, 1, 0) <= 0)
        return true;
    parent_has_gone = true;
    return false;
}

__attribute__((destructor)) static void report_orphaned_passes(void) {
    if (shared && parent_has_gone)
        fprintf(stderr,
                "layerdiff: `layerdiff run` stopped reading, so %llu passes were dropped.\n",
                (unsigned long long)shared->lost_passes);
}

/* Rows leave an eighth of the ring to the other events, on which later tokens' names depend. */
static bool has_room(size_t size, Kind kind) {
    return shared->head - shared->tail + size <= ring_size - (kind == ROWS) * ring_size / 8;
}

bool has_room_for_rows(size_t size) { return has_room(size, ROWS); }

static uint64_t write_at(uint64_t place, const void *data, size_t size) {
    char *ring = (char *)shared + RING_START;
    size_t start = place % ring_size, first = size < ring_size - start ? size : ring_size - start;
    if (size) memcpy(ring + start, data, first), memcpy(ring, (char *)data + first, size - first);
    return place + size;
}

bool post(Event event, int count, const Piece *pieces) {
    if (!channel() || parent_has_gone) return false;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    event.size = sizeof event + 2 * sizeof(int64_t);
    for (int i = 0; i < count; i++) event.size += pieces[i].size;
    pthread_mutex_lock(&writing);
    bool fits = has_room(event.size, event.kind);
    if (fits) {
        /* The count of lost events tells the parent where in the stream there is a gap. */
        int64_t stamp[] = {now.tv_sec * 1000000000LL + now.tv_nsec, shared->lost_events};
        uint64_t place =
            write_at(write_at(shared->head, &event, sizeof event), stamp, sizeof stamp);
        for (int i = 0; i < count; i++) place = write_at(place, pieces[i].data, pieces[i].size);
        shared->head = place;
    } else if (event.kind == ROWS) {
        shared->lost_passes++;
    } else {
        shared->lost_events++;
    }
    pthread_mutex_unlock(&writing);
    return fits;
}

void refuse(const char *reason) {
    static const char *_Atomic last;
    if (atomic_exchange(&last, reason) != reason)
        post((Event){.kind = REFUSED}, 1, &(Piece){reason, strlen(reason)});
}

static int64_t microseconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
}

void await(_Atomic uint64_t *word, uint64_t value, int microseconds) {
    if (!parent_is_alive() || send(socket_fd, "", 1, MSG_NOSIGNAL) != 1) return;
    int64_t deadline = microseconds_now() + microseconds;
    while (*word != value && microseconds_now() < deadline) usleep(PAUSE_MICROSECONDS);
}

uint64_t digest_of(const void *data, size_t size, uint64_t digest) {
    for (size_t at = 0; at < size; at += 8) {
        uint64_t word = 0;
        memcpy(&word, (const char *)data + at, size - at < 8 ? size - at : 8);
        digest = (digest ^ word) * 0x9E3779B97F4A7C15u;
        digest ^= digest >> 29;
    }
    return digest;
}
