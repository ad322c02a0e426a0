/* Preloaded into a process, it sees every change to a file, SQLite's too, and can fail one of them. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { OFF, LOG, KILL, FULL };

static int mode, countdown, log_descriptor;

/* KILL ends the process at the nth change, halfway through if that is a write. FULL refuses it, and
   every later one that needs space. LOG lists the changes. */
void arm(int new_mode, int nth, int descriptor) { mode = new_mode, countdown = nth, log_descriptor = descriptor; }

int has_fired(void) { return countdown <= 0; }

static int strikes(const char *call, const char *path) {
    char line[PATH_MAX + 32];
    if (mode == OFF || !strstr(path, "/watched")) return 0;
    if (mode == LOG) syscall(SYS_write, log_descriptor, line, snprintf(line, sizeof line, "%s %s\n", call, path));
    return __atomic_sub_fetch(&countdown, 1, __ATOMIC_SEQ_CST) <= 0 && mode != LOG;
}

static int strikes_at(const char *call, int descriptor) {
    char link[32], path[PATH_MAX] = "";
    if (mode == OFF) return 0;
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && strikes(call, path);
}

static int fail(void) {
    if (mode == KILL) kill(getpid(), SIGKILL), pause();
    errno = ENOSPC;
    return -1;
}

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

ssize_t write(int fd, const void *data, size_t size) {
    return strikes_at("write", fd) ? (REAL(write)(fd, data, size / 2), fail()) : REAL(write)(fd, data, size);
}

ssize_t pwrite64(int fd, const void *data, size_t size, off64_t at) {
    if (!strikes_at("write", fd)) return REAL(pwrite64)(fd, data, size, at);
    REAL(pwrite64)(fd, data, size / 2, at);
    return fail();
}

ssize_t pwrite(int fd, const void *data, size_t size, off_t at) { return pwrite64(fd, data, size, at); }

int fsync(int fd) { return strikes_at("sync", fd) ? fail() : REAL(fsync)(fd); }

int fdatasync(int fd) { return strikes_at("sync", fd) ? fail() : REAL(fdatasync)(fd); }

int ftruncate64(int fd, off64_t size) {
    return strikes_at("truncate", fd) && mode == KILL ? fail() : REAL(ftruncate64)(fd, size);
}

int unlink(const char *path) { return strikes("unlink", path) && mode == KILL ? fail() : REAL(unlink)(path); }

int rename(const char *from, const char *to) { return strikes("rename", to) ? fail() : REAL(rename)(from, to); }
