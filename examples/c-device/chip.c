/* A device in C with add, multiply, RMS norm, SiLU and a matmul on int4 or int8 weights. Its hardware
 * is the host's memory and some plain loops. See docs/plugins.md.
 *
 *     lmcast devices header > lmcast_device.h
 *     cc -O2 -shared -fPIC -I . examples/c-device/chip.c -o libchip.so -lm
 *     lmcast devices check plugin:./libchip.so
 */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "lmcast_device.h"

/* The kernels. Each computes one row of an op's result `y`, from that row of its first operand `x`. */

typedef struct {
    const lmcast_op *op;
    const lmcast_tensor *result, *other; /* `other` is the second operand, if the op has one */
    float *y;
    const float *x;
    const char *other_rows;
    int64_t index;
} Row;

typedef void Kernel(const Row *row);

/* A vector has a pitch of 0, so it needs no case of its own. */
static const float *other_row(const Row *r, int64_t index) { return (const float *)(r->other_rows + index * r->other->pitch); }

static void add(const Row *r) {
    const float *b = other_row(r, r->index);
    for (int64_t i = 0; i < r->result->width; i++) r->y[i] = r->x[i] + b[i];
}

static void mul(const Row *r) {
    const float *b = other_row(r, r->index);
    for (int64_t i = 0; i < r->result->width; i++) r->y[i] = r->x[i] * b[i];
}

static void silu(const Row *r) {
    for (int64_t i = 0; i < r->result->width; i++) r->y[i] = r->x[i] / (1 + expf(-r->x[i]));
}

/* A row may be several heads, each as long as the weights. */
static void rms_norm(const Row *r) {
    const float *weights = other_row(r, 0);
    int64_t size = r->other->width;
    for (int64_t start = 0; start < r->result->width; start += size) {
        double squares = 0;
        for (int64_t i = start; i < start + size; i++) squares += (double)r->x[i] * r->x[i];
        float factor = (float)(1 / sqrt(squares / (double)size + lmcast_attribute_of(r->op, "eps")));
        for (int64_t i = 0; i < size; i++) r->y[start + i] = r->x[start + i] * factor * weights[i];
    }
}

/* A row of the matrix is its groups' scales, and then its codes. */
static void matmul(const Row *r) {
    const lmcast_tensor *matrix = r->other;
    int64_t groups = (matrix->width + matrix->group - 1) / matrix->group;
    for (int64_t output = 0; output < r->result->width; output++) {
        const float *scales = other_row(r, output);
        const uint8_t *codes = (const uint8_t *)(scales + groups);
        float total = 0;
        for (int64_t group = 0, i = 0; group < groups; group++) {
            int64_t end = i + matrix->group < matrix->width ? i + matrix->group : matrix->width;
            float sum = 0;
            for (; i < end; i++) sum += r->x[i] * (float)(matrix->bits == 4 ? (codes[i / 2] >> i % 2 * 4 & 15) - 8 : codes[i] - 128);
            total += scales[group] * sum;
        }
        r->y[output] = total;
    }
}

static Kernel *kernel_for(const lmcast_op *op) {
    static const struct {
        const char *label;
        Kernel *kernel;
    } kernels[] = {{"add", add}, {"mul", mul}, {"silu", silu}, {"rms_norm", rms_norm}, {"matmul", matmul}};
    for (size_t i = 0; i < sizeof kernels / sizeof *kernels; i++)
        if (!strcmp(op->label, kernels[i].label)) return kernels[i].kernel;
    return NULL;
}

/* What lmcast asks while it compiles. It offers no matmul on other weights than these. */

static const lmcast_device_info *describe(void) {
    static const lmcast_device_info info = {.name = "example", .hardware = "plain C on the host", .weights = "int4g32 int8g32"};
    return &info;
}

static const char *refusal(const lmcast_segment *kernel) { return kernel_for(kernel->ops) ? NULL : "the example has no kernel for it"; }

/* The device's memory. An address is a pointer, and every allocation is kept until the device closes. */

typedef struct Allocation {
    struct Allocation *next;
    double bytes[];
} Allocation;

typedef struct {
    Allocation *allocations;
} Chip;

static const char *open_chip(const lmcast_device_options *options, void **device) {
    (void)options;
    return (*device = calloc(1, sizeof(Chip))) ? NULL : "out of memory";
}

static void close_chip(void *device) {
    for (Allocation *each = ((Chip *)device)->allocations, *next; each; each = next) {
        next = each->next;
        free(each);
    }
    free(device);
}

static const char *allocate(void *device, int64_t size, uint64_t *address) {
    Chip *chip = device;
    Allocation *allocation = malloc(sizeof *allocation + (size_t)size);
    if (!allocation) return "out of memory";
    allocation->next = chip->allocations;
    chip->allocations = allocation;
    *address = (uintptr_t)allocation->bytes;
    return NULL;
}

static char *pointer(uint64_t address) { return (char *)(uintptr_t)address; }

static const char *write_bytes(void *device, uint64_t to, const void *from, int64_t size) {
    (void)device;
    memcpy(pointer(to), from, (size_t)size);
    return NULL;
}

static const char *read_bytes(void *device, void *to, uint64_t from, int64_t size) {
    (void)device;
    memcpy(to, pointer(from), (size_t)size);
    return NULL;
}

/* A program is the segment itself, with room for the time of each op. */

typedef struct {
    const lmcast_segment *segment;
    double seconds[];
} Program;

static const char *load(void *device, const lmcast_segment *segment, void **loaded) {
    uint64_t address;
    const char *error = allocate(device, (int64_t)sizeof(Program) + segment->op_count * (int64_t)sizeof(double), &address);
    if (error) return error;
    Program *program = *loaded = pointer(address);
    program->segment = segment;
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void run_op(const lmcast_op *op, const lmcast_tensor *tensors, const lmcast_call *call) {
    int64_t x = op->operands[0], other = op->operands[op->operand_count - 1];
    Row row = {.op = op, .result = &tensors[op->result], .other = &tensors[other], .other_rows = pointer(call->addresses[other])};
    Kernel *kernel = kernel_for(op);
    for (row.index = 0; row.index < lmcast_rows(row.result, call); row.index++) {
        row.y = (float *)(pointer(call->addresses[op->result]) + row.index * row.result->pitch);
        row.x = (const float *)(pointer(call->addresses[x]) + row.index * tensors[x].pitch);
        kernel(&row);
    }
}

static const char *run(void *device, void *loaded, const lmcast_call *call) {
    (void)device;
    Program *program = loaded;
    for (int64_t i = 0; i < program->segment->op_count; i++) {
        double start = now();
        run_op(&program->segment->ops[i], program->segment->tensors, call);
        program->seconds[i] = now() - start;
    }
    return NULL;
}

static const char *times(void *device, void *loaded, double *seconds) {
    (void)device;
    const Program *program = loaded;
    memcpy(seconds, program->seconds, (size_t)program->segment->op_count * sizeof(double));
    return NULL;
}

const lmcast_device *lmcast_device_table(void) {
    static const lmcast_device table = {
        .version = LMCAST_DEVICE_VERSION,
        .describe = describe,
        .refusal = refusal,
        .open = open_chip,
        .close = close_chip,
        .allocate = allocate,
        .write = write_bytes,
        .read = read_bytes,
        .load = load,
        .run = run,
        .times = times,
    };
    return &table;
}
