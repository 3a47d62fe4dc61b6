#define _GNU_SOURCE
#define _DARWIN_C_SOURCE
#include "system.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <io.h>
#include <windows.h>

static bool reach_disk(FILE *file) { return !_commit(fileno(file)); }
static bool move_over(const char *from, const char *to) { return MoveFileExA(from, to, MOVEFILE_REPLACE_EXISTING); }
static void to_local(time_t now, struct tm *local) { localtime_s(local, &now); }

void *allocate_zeros(size_t size) { return VirtualAlloc(NULL, size + !size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }

void free_zeros(void *memory, size_t size) {
    (void)size;
    if (memory) VirtualFree(memory, 0, MEM_RELEASE);
}

int64_t free_memory(void) {
    MEMORYSTATUSEX status = {.dwLength = sizeof status};
    return GlobalMemoryStatusEx(&status) ? (int64_t)status.ullAvailPhys : INT64_MAX;
}

/* Windows lets no one shrink a file that is mapped. */
void guard_mapping(void *start, size_t size) { (void)start, (void)size; }
bool mapping_has_faulted(void) { return false; }

void *open_library(const char *path) { return LoadLibraryA(path); }
const char *library_error(void) { return "it or a library that it needs is missing, or is for another machine"; }
void *library_symbol(void *library, const char *name) { return (void *)GetProcAddress(library, name); }
void close_library(void *library) { FreeLibrary(library); }

double seconds_now(void) {
    LARGE_INTEGER now, rate;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&rate);
    return (double)now.QuadPart / (double)rate.QuadPart;
}

int64_t process_id(void) { return GetCurrentProcessId(); }
void yield_core(void) { SwitchToThread(); }
void nap(void) { Sleep(0); }

struct Thread {
    void (*body)(void *), *argument;
    HANDLE handle, woken;
};

static DWORD WINAPI enter(void *thread) {
    ((Thread *)thread)->body(((Thread *)thread)->argument);
    return 0;
}

bool thread_start(Thread **started, void (*body)(void *), void *argument) {
    Thread *thread = *started = malloc(sizeof *thread);
    if (!thread) return false;
    *thread = (Thread){body, argument, NULL, CreateEventW(NULL, FALSE, FALSE, NULL)};
    if (thread->woken && (thread->handle = CreateThread(NULL, 0, enter, thread, 0, NULL))) return true;
    if (thread->woken) CloseHandle(thread->woken);
    free(thread);
    return false;
}

void thread_sleep(Thread *self) { WaitForSingleObject(self->woken, INFINITE); }
void thread_wake(Thread *thread) { SetEvent(thread->woken); }

void thread_join(Thread *thread) {
    WaitForSingleObject(thread->handle, INFINITE);
    CloseHandle(thread->handle);
    CloseHandle(thread->woken);
    free(thread);
}

#else
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>

#define HUGE_PAGE ((size_t)2 << 20)

#ifndef MAP_NORESERVE
#define MAP_NORESERVE 0
#endif

static bool reach_disk(FILE *file) { return !fsync(fileno(file)); }
static bool move_over(const char *from, const char *to) { return !rename(from, to); }
static void to_local(time_t now, struct tm *local) { localtime_r(&now, local); }

void *allocate_zeros(size_t size) {
    void *memory = NULL;
    if (size < HUGE_PAGE) return posix_memalign(&memory, 4096, size + !size) ? NULL : memset(memory, 0, size);
    memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
    madvise(memory, size, MADV_HUGEPAGE);
#endif
    return memory;
}

void free_zeros(void *memory, size_t size) {
    if (size < HUGE_PAGE) free(memory);
    else if (memory) munmap(memory, size);
}

/* Return the number that `format` finds on a line of a file, times `unit`, or `most` if that is less. */
static int64_t at_most(int64_t most, const char *path, const char *format, int64_t unit) {
    FILE *file = fopen(path, "r");
    char line[128];
    long long number;
    while (file && fgets(line, sizeof line, file))
        if (sscanf(line, format, &number) == 1 && number < most / unit) most = number * unit;
    if (file) fclose(file);
    return most;
}

/* Without Linux's files, this is all the memory that there is. A container's limit counts in full. */
int64_t free_memory(void) {
    int64_t bytes = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    bytes = at_most(bytes, "/proc/meminfo", "MemAvailable: %lld", 1024);
    bytes = at_most(bytes, "/sys/fs/cgroup/memory.max", "%lld", 1);
    return at_most(bytes, "/sys/fs/cgroup/memory/memory.limit_in_bytes", "%lld", 1);
}

static struct {
    char *start;
    size_t size;
    struct sigaction previous;
    volatile sig_atomic_t has_faulted;
} guard;

/* On return the faulting instruction runs again: on zeros, or else under the previous handler. */
static void on_bus_error(int number, siginfo_t *fault, void *context) {
    (void)context;
    if ((uintptr_t)fault->si_addr - (uintptr_t)guard.start < guard.size) {
        guard.has_faulted = 1;
        if (mmap(guard.start, guard.size, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANON, -1, 0) != MAP_FAILED) return;
    }
    sigaction(number, &guard.previous, NULL);
    if (fault->si_code <= 0) raise(number); /* another process sent it, so it would not come again */
}

void guard_mapping(void *start, size_t size) {
    if (guard.start) sigaction(SIGBUS, &guard.previous, NULL);
    guard.start = start, guard.size = size, guard.has_faulted = 0;
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
    if (start) sigaction(SIGBUS, &action, &guard.previous);
}

bool mapping_has_faulted(void) { return guard.has_faulted; }

void *open_library(const char *path) { return dlopen(path, RTLD_NOW | RTLD_LOCAL); }
const char *library_error(void) { return dlerror(); }
void *library_symbol(void *library, const char *name) { return dlsym(library, name); }
void close_library(void *library) { dlclose(library); }

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

int64_t process_id(void) { return getpid(); }
void yield_core(void) { sched_yield(); }
void nap(void) { nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL); }

struct Thread {
    void (*body)(void *), *argument;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    bool is_woken;
    pthread_t handle;
};

static void *enter(void *thread) {
    ((Thread *)thread)->body(((Thread *)thread)->argument);
    return NULL;
}

bool thread_start(Thread **started, void (*body)(void *), void *argument) {
    Thread *thread = *started = malloc(sizeof *thread);
    if (!thread) return false;
    *thread = (Thread){body, argument, .lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
    sigset_t all, before; /* it inherits this mask, so signals stay with the host program */
    sigfillset(&all);
    sigdelset(&all, SIGBUS); /* a fault that is blocked ends the process, whatever the handler */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread->handle, NULL, enter, thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) free(thread);
    return !error;
}

void thread_sleep(Thread *self) {
    pthread_mutex_lock(&self->lock);
    while (!self->is_woken) pthread_cond_wait(&self->wake, &self->lock);
    self->is_woken = false;
    pthread_mutex_unlock(&self->lock);
}

void thread_wake(Thread *thread) {
    pthread_mutex_lock(&thread->lock);
    thread->is_woken = true;
    pthread_cond_signal(&thread->wake);
    pthread_mutex_unlock(&thread->lock);
}

void thread_join(Thread *thread) {
    pthread_join(thread->handle, NULL);
    pthread_cond_destroy(&thread->wake);
    pthread_mutex_destroy(&thread->lock);
    free(thread);
}

#endif

bool is_regular(FILE *file) {
    struct stat status;
    return !fstat(fileno(file), &status) && S_ISREG(status.st_mode);
}

FILE *start_draft(const char *path, char **draft) {
    if (!(*draft = malloc(strlen(path) + sizeof ".XXXXXX"))) return NULL;
    int descriptor = mkstemp(strcat(strcpy(*draft, path), ".XXXXXX"));
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "wb");
    if (!file && descriptor >= 0) close(descriptor), remove(*draft);
    if (!file) free(*draft);
    return file;
}

bool finish_draft(FILE *file, char *draft, const char *path) {
    bool is_whole = path && !fflush(file) && reach_disk(file);
    is_whole = !fclose(file) && is_whole && move_over(draft, path);
    int cause = errno;
    if (!is_whole) remove(draft);
    free(draft);
    errno = cause;
    return is_whole;
}

size_t format_now(char *text, size_t room, const char *format) {
    struct tm local = {0};
    to_local(time(NULL), &local);
    return strftime(text, room, format, &local);
}
