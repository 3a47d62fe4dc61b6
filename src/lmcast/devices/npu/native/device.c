/* The simulator behind lmcast_device.h, so that a C program can run a bundle for the NPU. It does for
 * one sequence what `runtime.py` and `table.py` do for many. `simulated.py` writes a segment's code. */
#include <stdlib.h>
#include <string.h>

#include "lmcast_device.h"
#include "simulator.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { SELECT, WRITE, HISTORY, ATTENTION };

/* A segment's code is a header, so many of each of the three records below, and the binary. */
typedef struct {
    int64_t scratch, regions, inputs, outputs, lists;
} Header;

typedef struct {
    int64_t tensor, size, is_state;
} Region;

typedef struct {
    int64_t tensor, offset, rows, size, tag;
} Area;

/* `firsts` to `tables` are tensors, or -1. The indices of a select are its `positions`. */
typedef struct {
    int64_t kind, rows, first_row, step, firsts, positions, slots, tables, block_size, window;
} List;

/* Some bytes, which are followed by a tag for each. */
typedef struct {
    uint8_t *data;
    int64_t size;
} Block;

typedef struct {
    Block buffers[3], scratch, on_chip, table, bounds, regions;
    int buffer_count;
    Result result;
} Chip;

static const char *const NO_MEMORY = "the host has no memory for the simulated chip";

/* Make a block at least so large. One that grows keeps its bytes, but not its tags, which are zeros. */
static bool reserve(Block *block, int64_t size) {
    if (block->data && size <= block->size) return true;
    size = MAX(size, 2 * block->size);
    uint8_t *data = calloc(2, (size_t)size + 1);
    if (!data) return false;
    if (block->data) memcpy(data, block->data, (size_t)block->size);
    free(block->data);
    *block = (Block){data, size};
    return true;
}

static const lmcast_device_info *describe(void) {
    static const lmcast_device_info info = {.name = "npu"};
    return &info;
}

static const char *refusal(const lmcast_segment *kernel) {
    (void)kernel;
    return "the simulator runs only what --device npu has compiled";
}

static const char *open_chip(const lmcast_device_options *options, void **device) {
    (void)options;
    return (*device = calloc(1, sizeof(Chip))) ? NULL : NO_MEMORY;
}

static void close_chip(void *device) {
    Chip *chip = device;
    for (int i = 0; i < chip->buffer_count; i++) free(chip->buffers[i].data);
    free(chip->scratch.data), free(chip->on_chip.data), free(chip->table.data), free(chip->bounds.data);
    free(chip->regions.data), free(chip);
}

static const char *allocate(void *device, int64_t size, uint64_t *address) {
    Chip *chip = device;
    if (chip->buffer_count == 3 || !reserve(&chip->buffers[chip->buffer_count], size)) return NO_MEMORY;
    *address = (uintptr_t)chip->buffers[chip->buffer_count++].data;
    return NULL;
}

static const char *write_bytes(void *device, uint64_t to, const void *from, int64_t size) {
    (void)device;
    memcpy((void *)(uintptr_t)to, from, (size_t)size);
    return NULL;
}

static const char *read_bytes(void *device, void *to, uint64_t from, int64_t size) {
    (void)device;
    memcpy(to, (void *)(uintptr_t)from, (size_t)size);
    return NULL;
}

static const char *load(void *device, const lmcast_segment *segment, void **program) {
    (void)device;
    *program = (void *)segment;
    return segment->code_size ? NULL : refusal(segment);
}

static void *at(const lmcast_call *call, int64_t tensor) { return (void *)(uintptr_t)call->addresses[tensor]; }

/* Return the index of a position's row in its pool. */
static int32_t locate(const List *list, const lmcast_segment *segment, const lmcast_call *call, int64_t position) {
    int64_t entries = segment->tensors[list->tables].width, slot = *(int32_t *)at(call, list->slots);
    const int32_t *table = (int32_t *)at(call, list->tables) + slot * entries;
    return (int32_t)(table[position / list->block_size % entries] * list->block_size + position % list->block_size);
}

/* Write each row's bounds within an attention's list. Return how many positions the rows see, from `lowest`. */
static int64_t fill_bounds(const List *list, const lmcast_call *call, int64_t count, float *bounds, int64_t *lowest) {
    const int32_t *lasts = (int32_t *)at(call, list->positions) + list->first_row;
    int64_t highest = -1;
    for (int64_t row = 0; row < list->rows; row++) {
        int64_t last = row < count ? lasts[row] : -1, first = list->window ? MAX(0, last + 1 - list->window) : 0;
        if (row < count && list->firsts >= 0) first = MAX(first, ((int32_t *)at(call, list->firsts))[list->first_row + row]);
        if (first <= last) *lowest = highest < 0 ? first : MIN(*lowest, first), highest = MAX(highest, last);
        bounds[2 * row] = (float)first, bounds[2 * row + 1] = (float)last;
    }
    for (int64_t i = 0; i < 2 * list->rows; i++) bounds[i] -= (float)*lowest;
    return highest + 1 - *lowest;
}

/* Fill the state table and the attention bounds. Return the table's entries, or -1 without memory. */
static int64_t fill_table(Chip *chip, const List *lists, int64_t list_count, const lmcast_segment *segment, const lmcast_call *call) {
    int64_t used = 2 * list_count, bounds = 0;
    for (const List *list = lists; list < lists + list_count; list++) {
        const int32_t *positions = (int32_t *)at(call, list->positions) + list->first_row;
        int64_t count = lmcast_rows(&segment->tensors[list->positions], call) - list->first_row;
        int64_t length = list->rows * (list->kind == HISTORY ? list->window : 1), lowest = 0, seen = 0;
        if (list->kind == ATTENTION) {
            if (!reserve(&chip->bounds, 8 * (bounds + list->rows))) return -1;
            seen = fill_bounds(list, call, count, (float *)chip->bounds.data + 2 * bounds, &lowest);
            bounds += list->rows, length = MAX(1, (seen + list->step - 1) / list->step) * list->step;
        }
        if (!reserve(&chip->table, 4 * (used + length))) return -1;
        int32_t *table = (int32_t *)chip->table.data;
        table[2 * (list - lists)] = (int32_t)used, table[2 * (list - lists) + 1] = (int32_t)(length / list->step);
        for (int64_t i = 0; i < length; i++) {
            int64_t row = i % list->rows, position = -1;
            if (list->kind == ATTENTION) position = i < seen ? lowest + i : -1;
            else if (row < count) position = positions[row] + (list->kind == HISTORY ? i / list->rows + 1 - list->window : 0);
            table[used++] = position < 0 ? -1 : list->kind == SELECT ? (int32_t)position : locate(list, segment, call, position);
        }
    }
    return used;
}

/* Return the tags of some bytes in one of the buffers that lmcast has allocated. */
static uint8_t *tags_of(const Chip *chip, uint8_t *data) {
    const Block *buffer = chip->buffers;
    while ((uintptr_t)data - (uintptr_t)buffer->data >= (uintptr_t)buffer->size) buffer++;
    return data + buffer->size;
}

static const char *run(void *device, void *program, const lmcast_call *call) {
    Chip *chip = device;
    const lmcast_segment *segment = program;
    const Header *header = segment->code;
    const Region *regions = (const Region *)(header + 1);
    const Area *inputs = (const Area *)(regions + header->regions), *outputs = inputs + header->inputs;
    const List *lists = (const List *)(outputs + header->outputs);
    const int32_t *words = (const int32_t *)(lists + header->lists) + 2; /* past the magic and the version */
    const Machine *machine = (const Machine *)words;

    int64_t entries = fill_table(chip, lists, header->lists, segment, call);
    if (entries < 0 || !reserve(&chip->scratch, header->scratch) || !reserve(&chip->on_chip, machine->l2 + (int64_t)machine->tiles * machine->l1)
        || !reserve(&chip->regions, (2 + header->regions) * (int64_t)sizeof(Memory)))
        return NO_MEMORY;
    Memory *dram = (Memory *)chip->regions.data, *scratch = dram;
    dram[0] = (Memory){chip->scratch.data, chip->scratch.data + chip->scratch.size, header->scratch, true};
    dram[1] = (Memory){chip->bounds.data, NULL, chip->bounds.size, false};
    for (int64_t i = 0; i < header->regions; i++) {
        uint8_t *data = at(call, regions[i].tensor);
        dram[2 + i] = (Memory){data, regions[i].is_state ? tags_of(chip, data) : NULL, regions[i].size, regions[i].is_state};
    }
    memset(scratch->tags, 0, (size_t)header->scratch);
    for (const Area *area = inputs; area < outputs; area++) {
        memset(scratch->tags + area->offset, (int)area->tag, (size_t)(area->rows * area->size));
        memset(scratch->data + area->offset, 0, (size_t)(area->rows * area->size));
        memcpy(scratch->data + area->offset, at(call, area->tensor), (size_t)(lmcast_rows(&segment->tensors[area->tensor], call) * area->size));
    }

    int64_t count = ((const char *)segment->code + segment->code_size - (const char *)words) / 4;
    chip->result = (Result){0};
    simulate(words, count, (int32_t *)chip->table.data, entries, dram, 2 + header->regions, chip->on_chip.data, &chip->result);
    if (*chip->result.error) return chip->result.error;
    for (const Area *area = outputs; area < outputs + header->outputs; area++)
        memcpy(at(call, area->tensor), scratch->data + area->offset, (size_t)(lmcast_rows(&segment->tensors[area->tensor], call) * area->size));
    return NULL;
}

const lmcast_device *lmcast_device_table(void) {
    static const lmcast_device table = {
        LMCAST_DEVICE_VERSION, describe, refusal, open_chip, close_chip, allocate, write_bytes, read_bytes, load, run, NULL,
    };
    return &table;
}
