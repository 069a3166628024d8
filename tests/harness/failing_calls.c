// Preloaded into a daemon, this makes its calls to the C library fail while the test says so.
// The test and the library share the file that FAILING_CALLS names. failing_calls.py is the other side.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

// In the order of CALLS in failing_calls.py. PROC stands for both /proc and /sys.
enum kind {
    PROC_OPEN, PROC_READ, PROC_READLINK, PROC_STAT, PROC_LIST,
    OPEN, DUP, SOCKET, ACCEPT, CONNECT, PIDFD, THREAD
};

struct control {
    uint32_t kinds;    // One bit for each kind of call that fails.
    uint32_t error;    // 0 chooses one of the three for each call.
    uint32_t percent;  // Of those calls.
    uint32_t seed;
    uint32_t draws;
    uint32_t failures;
};

static volatile struct control *control;

__attribute__((constructor)) static void map_control(void) {
    int fd = open(getenv("FAILING_CALLS"), O_RDWR);
    void *mapped = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED) abort();
    close(fd);
    control = mapped;
}

// The next number of the seed's series, by SplitMix64.
static uint64_t draw(void) {
    uint64_t value = (uint64_t)control->seed << 32 | __atomic_add_fetch(&control->draws, 1, __ATOMIC_RELAXED);
    value *= 0x9e3779b97f4a7c15;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

static int is_chosen(enum kind kind) { return control && control->kinds >> kind & 1; }

// Whether this call fails. If so, errno is set.
static int fails(enum kind kind) {
    static const int errors[] = {EMFILE, ENOMEM, EIO};
    if (!is_chosen(kind) || draw() % 100 >= control->percent) return 0;
    __atomic_add_fetch(&control->failures, 1, __ATOMIC_RELAXED);
    errno = control->error ? (int)control->error : errors[draw() % 3];
    return 1;
}

static int is_proc_fd(int fd) {
    struct statfs found;
    if (fstatfs(fd, &found) != 0) return 0;
    return found.f_type == PROC_SUPER_MAGIC || found.f_type == SYSFS_MAGIC || found.f_type == CGROUP_SUPER_MAGIC ||
           found.f_type == CGROUP2_SUPER_MAGIC;
}

static int is_under(const char *path, const char *folder) {
    size_t length = strlen(folder);
    return strncmp(path, folder, length) == 0 && (path[length] == '/' || path[length] == '\0');
}

static int is_proc_path(int folder_fd, const char *path) {
    if (path[0] != '/') return folder_fd != AT_FDCWD && is_proc_fd(folder_fd);
    return is_under(path, "/proc") || is_under(path, "/sys");
}

static int fails_on_fd(enum kind kind, int fd) { return is_chosen(kind) && is_proc_fd(fd) && fails(kind); }

static int fails_on_path(enum kind kind, int folder_fd, const char *path) {
    return is_chosen(kind) && is_proc_path(folder_fd, path) && fails(kind);
}

static int open_fails(int folder_fd, const char *path) {
    return fails(is_proc_path(folder_fd, path) ? PROC_OPEN : OPEN);
}

// Defines a function that returns `failure` if `condition` holds, and otherwise calls the C library's own.
#define WRAP(type, name, parameters, arguments, condition, failure) \
    type name parameters {                                          \
        static type(*real) parameters;                              \
        if (!real) real = dlsym(RTLD_NEXT, #name);                  \
        return (condition) ? (failure) : real arguments;            \
    }

// The same, for a function whose last argument is optional.
#define WRAP_OPTIONAL(name, parameters, last, arguments, condition) \
    int name parameters {                                           \
        static int(*real) parameters;                               \
        if (!real) real = dlsym(RTLD_NEXT, #name);                  \
        va_list list;                                               \
        va_start(list, last);                                       \
        long optional = va_arg(list, long);                         \
        va_end(list);                                               \
        return (condition) ? -1 : real arguments;                   \
    }

// Python is built for large files, so it calls the names that end in 64.
WRAP_OPTIONAL(open64, (const char *path, int flags, ...), flags, (path, flags, optional), open_fails(AT_FDCWD, path))
WRAP_OPTIONAL(openat64, (int fd, const char *path, int flags, ...), flags, (fd, path, flags, optional),
              open_fails(fd, path))
WRAP(FILE *, fopen64, (const char *path, const char *mode), (path, mode), open_fails(AT_FDCWD, path), NULL)

WRAP(ssize_t, read, (int fd, void *data, size_t size), (fd, data, size), fails_on_fd(PROC_READ, fd), -1)
WRAP(ssize_t, pread64, (int fd, void *data, size_t size, off64_t offset), (fd, data, size, offset),
     fails_on_fd(PROC_READ, fd), -1)

WRAP(ssize_t, readlink, (const char *path, char *target, size_t size), (path, target, size),
     fails_on_path(PROC_READLINK, AT_FDCWD, path), -1)
WRAP(ssize_t, readlinkat, (int fd, const char *path, char *target, size_t size), (fd, path, target, size),
     fails_on_path(PROC_READLINK, fd, path), -1)

WRAP(int, stat64, (const char *path, struct stat64 *found), (path, found), fails_on_path(PROC_STAT, AT_FDCWD, path), -1)
WRAP(int, lstat64, (const char *path, struct stat64 *found), (path, found),
     fails_on_path(PROC_STAT, AT_FDCWD, path), -1)
WRAP(int, fstatat64, (int fd, const char *path, struct stat64 *found, int flags), (fd, path, found, flags),
     fails_on_path(PROC_STAT, fd, path), -1)

WRAP(DIR *, opendir, (const char *path), (path), fails(is_proc_path(AT_FDCWD, path) ? PROC_LIST : OPEN), NULL)
WRAP(DIR *, fdopendir, (int fd), (fd), fails_on_fd(PROC_LIST, fd), NULL)

WRAP(int, dup, (int fd), (fd), fails(DUP), -1)
WRAP_OPTIONAL(fcntl64, (int fd, int command, ...), command, (fd, command, optional),
              (command == F_DUPFD || command == F_DUPFD_CLOEXEC) && fails(DUP))

WRAP(int, socket, (int family, int type, int protocol), (family, type, protocol), fails(SOCKET), -1)
WRAP(int, socketpair, (int family, int type, int protocol, int fds[2]), (family, type, protocol, fds),
     fails(SOCKET), -1)
WRAP(int, accept4, (int fd, __SOCKADDR_ARG address, socklen_t *size, int flags), (fd, address, size, flags),
     fails(ACCEPT), -1)
WRAP(int, connect, (int fd, __CONST_SOCKADDR_ARG address, socklen_t size), (fd, address, size), fails(CONNECT), -1)

WRAP(int, pthread_create, (pthread_t *thread, const pthread_attr_t *options, void *(*run)(void *), void *argument),
     (thread, options, run, argument), fails(THREAD), errno)

// Python opens a pidfd through syscall().
long syscall(long number, ...) {
    static long (*real)(long, ...);
    if (!real) real = dlsym(RTLD_NEXT, "syscall");
    long words[6];
    va_list list;
    va_start(list, number);
    for (int index = 0; index < 6; index++) words[index] = va_arg(list, long);
    va_end(list);
    if (number == SYS_pidfd_open && fails(PIDFD)) return -1;
    return real(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}
