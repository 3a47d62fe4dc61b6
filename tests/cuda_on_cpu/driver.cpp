// A stand-in for libcuda.so.1, with the calls that lmcast makes, after the CUDA Driver API's manual.
// It runs a block's threads as coroutines, one warp after another, and refuses what a GPU would not
// do reliably. Work runs at once, unless a graph is being captured.

#define SHIM_DRIVER
#include "shim.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>

#include <map>
#include <string>
#include <vector>

enum Status {
    SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201, NOT_FOUND = 500, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719,
    CAPTURE_UNSUPPORTED = 900,
};

// The tests set and read these through ctypes.
extern "C" {
long shim_version, shim_architecture, shim_gpus, shim_memory, shim_fault;
long shim_allocated, shim_launches, shim_graph_launches, shim_waits, shim_bytes_in, shim_bytes_out;
char shim_folder[4096];
Index threadIdx, blockIdx;
}

namespace {

constexpr int WARP = 32, MOST_THREADS = 1024, ENDED = -1, EXCHANGING = -2;

struct Launch {
    Kernel *kernel;
    unsigned blocks, threads;
    std::vector<uint64_t> values;
};
using Graph = std::vector<Launch>;

struct Thread {
    jmp_buf place;
    bool exists;
    int waits_at;  // the line of a barrier, or ENDED or EXCHANGING
    unsigned exchanges, offered[2];
} threads[MOST_THREADS];

jmp_buf scheduler;
Kernel *running;
void *parameters[256];
Graph *captured;
std::map<char *, size_t> allocations;
thread_local void *context;

void pause_at(int place) {
    threads[threadIdx.x].waits_at = place;
    if (!_setjmp(threads[threadIdx.x].place)) _longjmp(scheduler, 1);
}

void run_thread() {
    for (;; pause_at(ENDED)) running->run(parameters);
}

void resume(unsigned index) {
    threadIdx.x = index;
    if (_setjmp(scheduler)) return;
    if (threads[index].exists) _longjmp(threads[index].place, 1);
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {malloc(1 << 16), 0, 1 << 16};
    makecontext(&start, run_thread, 0);
    threads[index].exists = true;
    setcontext(&start);
}

// Runs a warp up to its next barrier. Returns whether all its lanes took part in each shuffle.
bool run_warp(unsigned first) {
    for (int exchanging = WARP; exchanging;) {
        if (exchanging != WARP) return false;
        exchanging = 0;
        for (unsigned index = first; index < first + WARP; index++) {
            resume(index);
            exchanging += threads[index].waits_at == EXCHANGING;
        }
    }
    return true;
}

// Returns whether all threads met at the same barriers. The warps' order changes from block to
// block, so that a missing barrier shows.
bool run_block(unsigned count) {
    do {
        for (unsigned warp = 0; warp < count; warp += WARP)
            if (!run_warp(blockIdx.x % 2 ? count - WARP - warp : warp)) return false;
        for (unsigned index = 0; index < count; index++)
            if (threads[index].waits_at != threads[0].waits_at) return false;
    } while (threads[0].waits_at != ENDED);
    return true;
}

void run(Launch &launch) {
    running = launch.kernel;
    for (size_t i = 0; i < launch.values.size(); i++) parameters[i] = &launch.values[i];
    for (blockIdx.x = 0; blockIdx.x < launch.blocks && !shim_fault; blockIdx.x++)
        if (!run_block(launch.threads)) {
            shim_fault = LAUNCH_FAILED;
            for (Thread &thread : threads) thread.exists = false;
        }
}

bool is_allocated(char *start, size_t size) {
    auto above = allocations.upper_bound(start);
    return above-- != allocations.begin() && start + size <= above->first + above->second;
}

// The status of a call that needs a context. A fault stays, as it does on a GPU.
int status() { return context ? shim_fault : INVALID_CONTEXT; }
int outside_capture() { return captured ? CAPTURE_UNSUPPORTED : status(); }

int copy(void *to, void *from, char *on_device, size_t size, long &counter) {
    if (!is_allocated(on_device, size)) return INVALID_VALUE;
    memcpy(to, from, size);
    counter += size;
    return outside_capture();
}

template <class T, class Value> int give(T *result, Value value, int status = SUCCESS) {
    *result = (T)value;
    return status;
}

#define CALL(name, ...) {#name, (void *)+[] __VA_ARGS__}
const std::map<std::string, void *> CALLS = {
    CALL(cuInit, (unsigned) -> int { return shim_gpus ? SUCCESS : NO_DEVICE; }),
    CALL(cuDriverGetVersion, (int *version) { return give(version, shim_version); }),
    CALL(cuDeviceGetCount, (int *count) { return give(count, shim_gpus); }),
    CALL(cuDeviceGet, (int *device, int number) { return give(device, number); }),
    CALL(cuDeviceGetName, (char *name, int room, int device) {
        snprintf(name, room, "Imitation %d", device);
        return 0;
    }),
    CALL(cuDeviceGetAttribute, (int *value, int attribute, int) {
        long major = shim_architecture / 10, minor = shim_architecture % 10;
        return give(value, attribute == 75 ? major : attribute == 76 ? minor : 0);
    }),
    CALL(cuDevicePrimaryCtxRetain, (void **made, int) { return give(made, &allocations); }),
    CALL(cuCtxSetCurrent, (void *chosen) { return give(&context, chosen); }),
    CALL(cuMemGetInfo, (size_t *free, size_t *total) {
        *total = shim_memory;
        return give(free, shim_memory - shim_allocated, status());
    }),
    CALL(cuMemAlloc, (char **made, size_t size) -> int {
        if (!size || status()) return size ? status() : INVALID_VALUE;
        if (shim_allocated + (long)size > shim_memory) return OUT_OF_MEMORY;
        *made = (char *)memset(aligned_alloc(256, size + -size % 256), 0xff, size);  // NaN
        shim_allocated += allocations[*made] = size;
        return outside_capture();
    }),
    CALL(cuMemFree, (char *start) {
        shim_allocated -= allocations.extract(start).mapped();
        free(start);
        return status();
    }),
    CALL(cuMemcpyHtoDAsync, (char *to, void *from, size_t size, void *) {
        return copy(to, from, to, size, shim_bytes_in);
    }),
    CALL(cuMemcpyDtoHAsync, (void *to, char *from, size_t size, void *) {
        return copy(to, from, from, size, shim_bytes_out);
    }),
    CALL(cuStreamCreate, (void **made, unsigned) { return give(made, &captured, status()); }),
    CALL(cuStreamDestroy, (void *) { return status(); }),
    CALL(cuStreamSynchronize, (void *) { return shim_waits++, outside_capture(); }),
    CALL(cuModuleLoadData, (void **made, char *image) {
        return give(made, shim_folder, memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : status());
    }),
    CALL(cuModuleUnload, (void *) { return status(); }),
    CALL(cuModuleGetFunction, (void **made, void *, char *name) {
        void *library = dlopen((shim_folder + ("/" + std::string(name)) + ".so").c_str(), RTLD_NOW);
        return library ? give(made, dlsym(library, "shim_kernel")) : NOT_FOUND;
    }),
    CALL(cuLaunchKernel, (Kernel *kernel, unsigned blocks, unsigned y, unsigned z, unsigned count,
                          unsigned, unsigned, unsigned, void *, void **given, void **) -> int {
        if (!blocks || y * z != 1 || count % WARP || count > MOST_THREADS) return INVALID_VALUE;
        Launch launch{kernel, blocks, count, std::vector<uint64_t>(kernel->count)};
        for (int i = 0; i < kernel->count; i++) memcpy(&launch.values[i], given[i], kernel->sizes[i]);
        if (captured) captured->push_back(launch);
        else shim_launches++, run(launch);
        return status();
    }),
    CALL(cuStreamBeginCapture, (void *, int) { return give(&captured, new Graph, outside_capture()); }),
    CALL(cuStreamEndCapture, (void *, Graph **made) {
        *made = captured;
        return give(&captured, nullptr, status());
    }),
    CALL(cuGraphInstantiateWithFlags, (Graph **made, Graph *graph, unsigned long long) {
        return give(made, new Graph(*graph), status());
    }),
    CALL(cuGraphLaunch, (Graph *graph, void *) {
        for (Launch &launch : *graph) run(launch);
        return shim_graph_launches++, outside_capture();
    }),
    CALL(cuGraphDestroy, (Graph *graph) { return delete graph, 0; }),
    CALL(cuGraphExecDestroy, (Graph *graph) { return delete graph, 0; }),
    CALL(cuEventCreate, (timespec **made, unsigned) { return give(made, new timespec, status()); }),
    CALL(cuEventDestroy, (timespec *event) { return delete event, 0; }),
    CALL(cuEventRecord, (timespec *event, void *) { return clock_gettime(CLOCK_MONOTONIC, event); }),
    CALL(cuEventElapsedTime, (float *milliseconds, timespec *a, timespec *b) {
        return give(milliseconds, (b->tv_sec - a->tv_sec) * 1e3 + (b->tv_nsec - a->tv_nsec) / 1e6);
    }),
};

}  // namespace

extern "C" {

void shim_barrier(int line) { pause_at(line); }

// Two places take turns, since a lane may offer its next value before its partner has read this one.
unsigned shim_exchange(unsigned value, int lane_mask) {
    Thread &thread = threads[threadIdx.x];
    int turn = thread.exchanges++ % 2;
    thread.offered[turn] = value;
    pause_at(EXCHANGING);
    return threads[threadIdx.x ^ lane_mask % WARP].offered[turn];
}

void shim_misaligned() { shim_fault = MISALIGNED_ADDRESS; }

// The bindings find every other call through this one.
int cuGetProcAddress_v2(const char *name, void **found, int, uint64_t, int *outcome) {
    *found = CALLS.count(name) ? CALLS.at(name) : nullptr;
    if (outcome) *outcome = !*found;
    return SUCCESS;
}
}
