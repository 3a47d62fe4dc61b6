/* The sequencer sends one instruction a cycle, in order, and stalls at a full queue. Among the
 * instructions at the heads of the queues, the one that can start soonest runs next. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "simulator.h"

#define MAX(a, b) ((a) > (b) ? (a) : (b))

static const char *const NAMES[] = {"weights", "fetch", "store", "scatter", "gather", "matrix", "vector"};

typedef struct {
    const int32_t *at, *end, *body;
    int64_t index, first, length, turn, turns, time;
} Sequencer;

_Noreturn void fail(Simulator *s, const char *format, ...) {
    char *error = s->result->error;
    int used = 0;
    if (s->task) used = sprintf(error, "at instruction %lld (%s), ", (long long)s->task->index, NAMES[s->engine]);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error + used, sizeof s->result->error - (size_t)used, format, arguments);
    va_end(arguments);
    longjmp(s->stop, 1);
}

void touch(Simulator *s, int64_t memory, int64_t start, int64_t size, bool writes) {
    const char *name = memory == L1 ? "L1" : memory == L2 ? "L2" : "DRAM";
    const Memory *whole = memory == L1 ? &s->l1 : memory == L2 ? &s->l2 : &s->regions[memory];
    int64_t end = start + size;
    if (start < 0 || size <= 0 || end > whole->size || (writes && !whole->is_writable))
        fail(s, "an access out of bounds: bytes %lld to %lld of %s", (long long)start, (long long)end, name);
    if (memory == L1) s->result->peak_l1 = MAX(s->result->peak_l1, end);
    if (memory == L2) s->result->peak_l2 = MAX(s->result->peak_l2, end);
    if (!whole->is_writable) return;
    s->task->accesses[s->task->access_count++] = (Access){memory, start, end, writes};
    for (int other = 0; other < ENGINES; other++) {
        const Queue *queue = &s->queues[other];
        for (int64_t at = s->task->clock[other]; at < queue->started; at++)
            for (int i = 0; i < queue->tasks[at].access_count; i++) {
                Access earlier = queue->tasks[at].accesses[i];
                if (earlier.memory == memory && earlier.start < end && start < earlier.end && (writes || earlier.writes))
                    fail(s, "a race with instruction %lld (%s) on byte %lld of %s", (long long)queue->tasks[at].index,
                         NAMES[other], (long long)MAX(start, earlier.start), name);
            }
    }
}

/* Send the next instruction to its queue. Returns false at the end of the stream, or at a full queue. */
static bool send(Simulator *s, Sequencer *q) {
    if (q->body && q->index == q->first + q->length) {
        if (++q->turn < q->turns) q->at = q->body, q->index = q->first;
        else q->body = NULL, q->turn = 0;
    }
    if (q->at == q->end) return false;
    uint32_t head = (uint32_t)*q->at, opcode = head & 255, engine = head >> 8 & 255, waits = head >> 16;
    if (opcode >= OPCODES || engine >= ENGINES || 1 + waits + FIELDS[opcode] > q->end - q->at)
        fail(s, "instruction %lld is malformed", (long long)q->index);
    const int32_t *next = q->at + 1 + waits + FIELDS[opcode];
    if (opcode == REPEAT) {
        const Repeat *f = (const Repeat *)(q->at + 1 + waits);
        if (q->body || f->length < 1 || f->entry < 0 || f->entry >= s->entries || s->table[f->entry] < 1)
            fail(s, "the loop at instruction %lld is malformed", (long long)q->index);
        q->body = q->at = next, q->first = ++q->index, q->length = f->length, q->turns = s->table[f->entry];
        return true;
    }
    Queue *queue = &s->queues[engine];
    int64_t displaced = queue->sent - s->machine.queue_depth;
    if (displaced >= queue->started) return false;
    if (queue->sent == queue->capacity) {
        Task *more = realloc(queue->tasks, (size_t)(queue->capacity = 2 * queue->capacity + 256) * sizeof(Task));
        if (!more) fail(s, "the host is out of memory");
        queue->tasks = more;
    }
    q->time = MAX(q->time + 1, displaced < 0 ? 0 : queue->tasks[displaced].start);
    Task task = {.words = q->at, .index = q->index, .turn = q->turn, .sent = q->time};
    for (uint32_t i = 1; i <= waits; i++) {
        uint16_t other = (uint16_t)q->at[i];
        if (other >= ENGINES) fail(s, "instruction %lld is malformed", (long long)q->index);
        task.targets[other] = (int32_t)MAX(0, s->queues[other].sent - (q->at[i] >> 16));
    }
    queue->tasks[queue->sent++] = task;
    q->at = next, q->index++;
    return true;
}

/* Return the cycle at which a queue's first instruction can start, or -1 if that is not yet known. */
static int64_t ready(const Simulator *s, const Queue *queue) {
    if (queue->started == queue->sent) return -1;
    const Task *task = &queue->tasks[queue->started];
    int64_t time = MAX(task->sent, queue->free);
    for (int other = 0; other < ENGINES; other++) {
        if (task->targets[other] > s->queues[other].started) return -1;
        if (task->targets[other]) time = MAX(time, s->queues[other].tasks[task->targets[other] - 1].end);
    }
    return time;
}

/* Run the instruction at the head of an engine's queue, from the cycle `start`. */
static void run_first(Simulator *s, int engine, int64_t start) {
    Queue *queue = &s->queues[engine];
    Task *task = &queue->tasks[queue->started], *before = queue->started ? task - 1 : NULL;
    if (before) memcpy(task->clock, before->clock, sizeof task->clock);
    for (int other = 0; other < ENGINES; other++)
        for (int third = 0; task->targets[other] && third < ENGINES; third++)
            task->clock[third] = MAX(task->clock[third], s->queues[other].tasks[task->targets[other] - 1].clock[third]);
    task->clock[engine] = (int32_t)queue->started + 1;

    int opcode = task->words[0] & 255;
    s->task = task, s->engine = engine, task->start = start;
    task->busy = execute(s, opcode, task->words + 1 + ((uint32_t)task->words[0] >> 16));
    s->task = NULL;
    int64_t latency = engine <= ENGINE_STORE ? s->machine.dram_latency : engine <= ENGINE_GATHER ? s->machine.l2_latency : 0;
    queue->free = start + task->busy, queue->started++;
    task->end = MAX(queue->free + (opcode == FENCE ? 0 : latency), before ? before->end : 0);
    s->result->cycles = MAX(s->result->cycles, task->end);
    if (s->result->ends) s->result->ends[task->index] = task->end;
    s->result->busy[engine] += task->busy, s->result->instructions++;
}

static void run(Simulator *s, Sequencer *sequencer) {
    for (int64_t dram_free = 0;;) {
        while (send(s, sequencer)) continue;
        int64_t soonest = INT64_MAX, waiting = 0;
        int chosen = -1;
        for (int engine = 0; engine < ENGINES; engine++) {
            int64_t time = ready(s, &s->queues[engine]), start = engine <= ENGINE_STORE ? MAX(time, dram_free) : time;
            if (time >= 0 && (start < soonest || (start == soonest && time < waiting)))
                soonest = start, waiting = time, chosen = engine;
        }
        if (chosen < 0) break;
        run_first(s, chosen, soonest);
        if (chosen <= ENGINE_STORE) dram_free = s->queues[chosen].free;
    }
    for (s->engine = 0; s->engine < ENGINES; s->engine++) {
        Queue *queue = &s->queues[s->engine];
        s->task = queue->started < queue->sent ? &queue->tasks[queue->started] : NULL;
        if (s->task) fail(s, "a deadlock: it waits for what can never finish");
    }
}

/* Fill in the result's timeline. */
static void draw(const Simulator *s) {
    double width = (double)MAX(1, s->result->cycles) / BINS;
    for (int engine = 0; engine < ENGINES; engine++)
        for (int64_t at = 0; at < s->queues[engine].started; at++) {
            const Task *task = &s->queues[engine].tasks[at];
            double start = (double)task->start / width, end = (double)(task->start + task->busy) / width;
            for (int bin = (int)start; bin < end && bin < BINS; bin++)
                s->result->timeline[engine][bin] += (float)((end < bin + 1 ? end : bin + 1) - MAX(start, bin));
        }
}

void simulate(const int32_t *words, int64_t count, const int32_t *table, int64_t entries, const Memory *regions,
              int64_t region_count, uint8_t *chip, Result *result) {
    Simulator *s = calloc(1, sizeof *s);
    if (!s) return (void)strcpy(result->error, "the host is out of memory");
    *s = (Simulator){*(const Machine *)words, table, entries, region_count, regions, .result = result};
    int64_t l1 = s->machine.l1, l2 = s->machine.l2, tiles = s->machine.tiles;
    s->l2 = (Memory){chip, chip ? chip + l2 : NULL, l2, true};
    s->l1 = (Memory){chip ? chip + 2 * l2 : NULL, chip ? chip + 2 * l2 + tiles * l1 : NULL, l1, true};
    if (!setjmp(s->stop)) {
        run(s, &(Sequencer){.at = words + sizeof(Machine) / 4, .end = words + count});
        draw(s);
    }
    if (chip) memset(s->l2.tags, 0, (size_t)result->peak_l2);
    for (int64_t tile = 0; chip && tile < tiles; tile++) memset(s->l1.tags + tile * l1, 0, (size_t)result->peak_l1);
    for (int engine = 0; engine < ENGINES; engine++) free(s->queues[engine].tasks);
    free(s->floats[0]), free(s->floats[1]), free(s);
}
