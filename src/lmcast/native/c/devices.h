/* Runs a bundle's segments on a device in C. `compiler/standalone_device.py` writes these records. */
#ifndef DEVICES_H
#define DEVICES_H

#include "model.h"

/* One of the device's programs. Its times count in a line of the profile for each op, or else in one. */
typedef struct {
    int64_t may_round, whole_line;
    Range tensors, ops, code, op_lines;
} Segment;

/* The rows in one of the host's buffers that are copied to or from a segment's tensor. */
typedef struct {
    int64_t tensor, buffer, offset, pitch, size;
} Copy;

/* A launch's segment for at most so many rows and positions, with a `Place` for each of its tensors. */
typedef struct {
    int64_t rows, length, segment;
    Range places, inputs, outputs;
} Variant;

enum { EACH_STEP, EACH_SEQUENCE, EACH_ROW };

/* Launch number `index` of a program. See `SegmentEntry` in `bundle/manifest.py`. */
typedef struct {
    int64_t program, index, each, on_wanted_rows, window;
    int64_t lasts; /* the offset among the inputs of the last position that each row attends to */
    Range variants;
} DeviceLaunch;

/* Load the device's library, by default the bundle's, and give it the weights and the segments. */
int32_t open_device(lmcast_model *model, const char *folder, const char *library, int32_t threads);

void close_device(lmcast_model *model);

/* Run a launch, and return a status. */
int32_t run_on_device(const lmcast_model *model, const DeviceLaunch *launch, int64_t rows, int64_t wanted);

#endif
