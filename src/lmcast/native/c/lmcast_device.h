/* The interface of a device that is written in C. It is EXPERIMENTAL: any release may change it, and
 * then raises LMCAST_DEVICE_VERSION, so that a library of another version is refused.
 *
 * The device is a shared library that exports lmcast_device_table. lmcast offers it each op of a model,
 * and the CPU runs those that it refuses. The ops that it takes come back to it as segments, which are
 * runs of ops. lmcast lays out all of its memory, and copies each segment's inputs and outputs.
 *
 * A function that returns text gives NULL on success, and else a message that stays valid until the
 * next call. One thread at a time calls an open device. */
#ifndef LMCAST_DEVICE_H
#define LMCAST_DEVICE_H

#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LMCAST_DEVICE_VERSION 1

/* What a tensor's first axis counts: nothing that changes, a step's rows, or those that get logits. */
enum { LMCAST_FIXED, LMCAST_ALL_ROWS, LMCAST_WANTED_ROWS };

/* An op's operand or result. Row i of it starts i x `pitch` bytes after its address, and is contiguous.
 *
 * - Activations are "f32", and indices and block tables are "i32".
 * - A vector is one "f32" row with a pitch of 0, so that it serves for every row.
 * - A matrix has a row for each output. A float one is "f32", "f16" or "bf16". A row of an integer one
 *   has a float scale for each group, then a float zero point for each if it `has_zeros`, and then the
 *   unsigned codes, padded to whole groups. A weight is scale x (code - zero point), and the zero point
 *   is otherwise 2^(bits - 1). Of two 4-bit codes, the first is in the byte's low half.
 * - State is [blocks][heads][positions in a block][head size], in "f32", "f16" or "bf16". It starts
 *   with any values, and no op reads a position before one has written it. */
typedef struct {
    char format[16];
    int64_t axis;
    int64_t shape[4]; /* 0 past its last axis; unless the axis is fixed, shape[0] is the most rows */
    int64_t width;    /* the values in a row */
    int64_t pitch;
    int64_t bits, group, has_zeros; /* of an integer matrix, whose codes take 4 or 8 bits; else 0 */
    double input_scale;             /* of what a matrix multiplies, if activations are static */
} lmcast_tensor;

typedef struct {
    char name[16];
    double value; /* 0 for none, as of an attention with no window */
} lmcast_attribute;

/* An op as `ir/ops.py`, `ir/paged.py` and `ir/ranks.py` define it. Its tensors are the segment's. */
typedef struct {
    char label[32];
    char kernel[32];    /* the name of the pattern that it is in, or else its label */
    int64_t kernel_ops; /* how many ops from this one on are one kernel; 0 if an earlier op began it */
    int64_t result, operand_count, operands[16];
    lmcast_attribute attributes[4];
} lmcast_op;

/* Some ops, in an order that can run. Those of one kernel are adjacent, with the innermost first. */
typedef struct {
    int64_t tensor_count, op_count;
    const lmcast_tensor *tensors;
    const lmcast_op *ops;
    int64_t may_round; /* whether a matmul on integer weights may round its input to int8 */
    int64_t code_size;
    const void *code; /* what a compiler in Python has made of the ops, if the device has one */
} lmcast_segment;

/* One run of a segment, with the address in the device's memory of each of its tensors. */
typedef struct {
    int64_t rows, wanted; /* `wanted` may be 0 */
    const uint64_t *addresses;
} lmcast_call;

/* What a device says about itself. Every field but the name may be 0. The manual explains them. */
typedef struct {
    const char *name;            /* a bundle runs only on a library of the name that it was compiled for */
    const char *hardware;        /* in words */
    const char *weights;         /* the formats that it wants, such as "int8c int4g32z bf16" */
    const char *activations;     /* such as "bf16" or "int8-row" */
    const char *cache;           /* "f32", "f16" or "bf16" */
    const char *const *patterns; /* a name and a pattern for each fused kernel, and then NULL */
    double tolerance;
    int64_t has_links; /* whether it is offered all_reduce and merge_attention */
} lmcast_device_info;

typedef struct {
    int32_t threads;     /* that the host uses */
    int32_t rank, ranks; /* with shards; else 0 and 1 */
    int32_t ordinal;     /* its place among the ranks on this host */
    /* Send `size` bytes to every rank, and receive those of each into `all`. Return 0 on success.
     * Either all ranks call it within `open`, or none does. It is NULL in a C program. */
    int32_t (*exchange)(const void *own, int64_t size, void *all);
} lmcast_device_options;

typedef struct {
    int64_t version; /* LMCAST_DEVICE_VERSION; it stays the first field in every version */

    /* These two must work without the hardware. A `kernel` is one op, or one match of a pattern, and
     * has one row for now. Return why the device cannot run it, or NULL if it can. */
    const lmcast_device_info *(*describe)(void);
    const char *(*refusal)(const lmcast_segment *kernel);

    /* Closing a device frees all of its memory and its programs. */
    const char *(*open)(const lmcast_device_options *options, void **device);
    void (*close)(void *device);

    /* lmcast allocates the weights, the state and the scratch, and adds offsets to their addresses. */
    const char *(*allocate)(void *device, int64_t size, uint64_t *address);
    const char *(*write)(void *device, uint64_t to, const void *from, int64_t size);
    const char *(*read)(void *device, void *to, uint64_t from, int64_t size);

    /* The segment stays valid until the device is closed. A run has finished when it returns. */
    const char *(*load)(void *device, const lmcast_segment *segment, void **program);
    const char *(*run)(void *device, void *program, const lmcast_call *call);

    /* Give the seconds of each op in the latest run. Those of a fused kernel are added up.
     * It may be NULL, and the profile then shows a segment as one line. */
    const char *(*times)(void *device, void *program, double *seconds);
} lmcast_device;

#ifdef _WIN32
__declspec(dllexport)
#elif defined __GNUC__
__attribute__((visibility("default")))
#endif
const lmcast_device *lmcast_device_table(void);

/* Return the rows that a tensor has in a call. */
static inline int64_t lmcast_rows(const lmcast_tensor *tensor, const lmcast_call *call) {
    return tensor->axis == LMCAST_FIXED ? tensor->shape[0] : tensor->axis == LMCAST_ALL_ROWS ? call->rows : call->wanted;
}

/* Return the value of an op's attribute, or 0 if it has none of that name. */
static inline double lmcast_attribute_of(const lmcast_op *op, const char *name) {
    for (int i = 0; i < 4; i++)
        if (!strcmp(op->attributes[i].name, name)) return op->attributes[i].value;
    return 0;
}

#ifdef __cplusplus
}
#endif

#endif
