/* What the simulator's two halves share: `sequencer.c` keeps time and order, and `units.c` computes. */
#include <setjmp.h>
#include <stdbool.h>

#include "isa.h"

enum { L1 = -2, L2 = -1, BINS = 120, MAX_ACCESSES = 4 };

/* L1, L2 or a region of DRAM. Each byte has the tag of the buffer that was last written there, or 0
 * if none was. Constants have no tags. */
typedef struct {
    uint8_t *data, *tags;
    int64_t size, is_writable;
} Memory;

typedef struct {
    int64_t cycles, instructions, dram_read, dram_written, macs, peak_l1, peak_l2, busy[ENGINES];
    float timeline[ENGINES][BINS]; /* the share of each bin in which an engine is busy */
    char error[320];
    int64_t *ends; /* if the caller sets it, the cycle at which each instruction has last finished */
} Result;

typedef struct {
    int64_t memory, start, end;
    bool writes;
} Access;

/* An instruction as the sequencer has sent it. */
typedef struct {
    const int32_t *words;
    int64_t index, turn, sent, start, busy, end;
    int32_t targets[ENGINES]; /* how many of each engine's tasks must be done before it starts */
    int32_t clock[ENGINES];   /* how many of each engine's are known to be done once it is */
    int32_t access_count;
    Access accesses[MAX_ACCESSES];
} Task;

typedef struct {
    Task *tasks;
    int64_t capacity, sent, started, free;
} Queue;

typedef struct {
    Machine machine;
    const int32_t *table;
    int64_t entries, region_count;
    const Memory *regions;
    Memory l1, l2; /* without data, only cycles are counted */
    Queue queues[ENGINES];
    Task *task;
    int engine;
    float *floats[2];
    int64_t float_counts[2];
    Result *result;
    jmp_buf stop;
} Simulator;

/* Run a binary, whose `words` are those after its version. `chip` has room for L2 and each tile's
 * L1, and for their tags, which must be zero. Without it only cycles are counted.
 * `result->error` is empty if the run succeeded. */
void simulate(const int32_t *words, int64_t count, const int32_t *table, int64_t entries, const Memory *regions,
              int64_t region_count, uint8_t *chip, Result *result);

/* Write an error into the result, and stop the run. */
_Noreturn void fail(Simulator *s, const char *format, ...);

/* Note that the running task touches a range. Stops if that is out of bounds, or races. */
void touch(Simulator *s, int64_t memory, int64_t start, int64_t size, bool writes);

/* Carry out an instruction, and return the cycles for which it occupies its engine. */
int64_t execute(Simulator *s, int opcode, const void *fields);
