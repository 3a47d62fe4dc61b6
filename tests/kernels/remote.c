/* remote LIBRARY ROWS THREADS (COUNT TASK)...
 * Reads a count, that many sizes, and the buffers, of which the last is the workspace. Runs the
 * phases, and writes the buffers back. Each ends at a guard page. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "program.h"

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW);
    int64_t rows = atoi(arguments[2]), threads = atoi(arguments[3]), buffers, sizes[MAX_TENSORS];
    uint8_t *tensors[MAX_TENSORS];
    if (!library || !fread(&buffers, 8, 1, stdin) || !fread(sizes, 8, buffers, stdin)) return 1;
    for (int i = 0; i < buffers; i++) {
        int64_t page = 1 << 16, room = (sizes[i] + page - 1) / page * page;
        uint8_t *memory = mmap(0, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
        tensors[i] = memory + room - sizes[i];
        if (mprotect(memory + room, page, PROT_NONE) || fread(tensors[i], 1, sizes[i], stdin) != sizes[i]) return 1;
    }
    for (int i = 4; i < count; i += 2) {
        Task *task = dlsym(library, arguments[i + 1]);
        for (int64_t left = ((Count *)dlsym(library, arguments[i]))(tensors, rows, threads); left--;)
            task(tensors, rows, threads, left, tensors[buffers - 1]);
    }
    for (int i = 0; i < buffers; i++) fwrite(tensors[i], 1, sizes[i], stdout);
    return 0;
}
