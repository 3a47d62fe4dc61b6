/* The declarations that the files which implement lmcast.h share. */
#ifndef MODEL_H
#define MODEL_H

#include <stdbool.h>

#include "files.h"
#include "lmcast.h"
#include "names.h" /* generated from `ir/entry_points.py` */
#include "program.h"
#include "session.h"

/* A range of bytes in native.bin. */
typedef struct {
    int64_t start, size;
} Range;

/* The array in such a range, and how many items of a type it has. */
#define ITEMS(model, range) ((const void *)((model)->data + (range).start))
#define COUNT(type, range) ((range).size / (int64_t)sizeof(type))

/* The values of an input that never changes, and the offset in the inputs to copy them to at load. */
typedef struct {
    int64_t offset;
    Range range;
} Fill;

/* What decides the size of a state tensor. See `StateShape` in `bundle/sizes.py`. */
typedef struct {
    int64_t block_bytes, block_size, least_positions, most_blocks;
} StateTensor;

/* What the library must know to run without Python. `compiler/standalone.py` generates it. */
typedef struct {
    uint64_t layout;  /* see lmcast_session_layout */
    int64_t runs_from_c; /* whether there is no shard, and no device that needs Python */
    int64_t sizes[LMCAST_BUFFERS]; /* without the state, whose size depends on the context */
    CheckedFile weights_file, data_file;
    int64_t longest_context, default_context;
    int64_t is_context_given, memory; /* what the compile was given; a memory of 0 is none */
    Range state_tensors;
    int64_t adapter_count, long_rope_length, window;
    Range fills, end_tokens, suppressed_tokens, token_starts, token_bytes;

    /* For each entry point: its smallest program or -1, its largest program's rows, and the offset
     * of each of its inputs or -1. */
    int64_t first_programs[ENTRY_COUNT], most_rows[ENTRY_COUNT], inputs[ENTRY_COUNT][INPUT_COUNT];

    int64_t width, image_width, image_height, patches, placeholder, filler;
    int64_t results;       /* the rows that the tower gives for one image */
    int64_t columns;       /* the width of the grid that they form for M-RoPE, or 0 */
    int64_t empty_results; /* how many of them, at the end, come from empty tiles */
    int64_t tower_results; /* their offset in the outputs */
    int64_t most_images, is_bidirectional;
    Range levels; /* floats [256][3]: the tower's input value for each byte, in each channel */
    Range picks;  /* for each of the tower's values, 1 + the index of an image's byte, or 0 for zero */

    Range launch_lines, line_names; /* see profile.c */

    /* The device, if it has any segments. See devices.h. */
    int64_t device_name;     /* where that starts in native.bin */
    int64_t device_sizes[3]; /* of its weights, its state and its scratch */
    Range device_segments, device_launches;
    char device_library[48]; /* the name of the bundle's copy for this platform, or empty */
    CheckedFile device_library_file, device_weights;
} Standalone;

extern const Standalone standalone;

/* An image in the sequence: its first position, and the tower's results for it. */
typedef struct {
    int32_t start;
    float *rows;
} Image;

typedef struct Device Device;

struct lmcast_model {
    lmcast_info info;
    void *buffers[LMCAST_BUFFERS];
    int64_t sizes[LMCAST_BUFFERS];
    int64_t *state_offsets;
    uint8_t *data; /* the content of native.bin */
    lmcast_session *session;
    Device *device;
    lmcast_time *times; /* the profile, if one is kept */

    int32_t adapter, computed, image_count;
    int32_t *tokens;
    Image *images;
};

static inline bool has_entry(Entry entry) { return standalone.first_programs[entry] >= 0; }

/* Choose the model's context, and lay out its state and the other buffers for that. Return a status. */
int32_t choose_sizes(lmcast_model *model, const lmcast_options *options);

/* Run the smallest program of an entry point that takes so many rows. Return a status. */
int32_t run_entry(const lmcast_model *model, Entry entry, int64_t rows, int64_t wanted);

/* Fill a step's inputs with the sequence's rows from `start` up to `end`. The last is the wanted one. */
void fill_step(const lmcast_model *model, int32_t start, int32_t end, bool is_long);

/* Fill the tower's inputs from an image's pixels. */
void fill_tower(const lmcast_model *model, const uint8_t *rgb);

/* Fill cross-attention's inputs with some of the tower's results, to be stored from `position` on. */
void fill_cross(const lmcast_model *model, const float *rows, int64_t count, int64_t position);

/* Return the image whose rows hold a position of the sequence, or NULL. */
const Image *image_at(const lmcast_model *model, int32_t position);

/* Compute the keys and values that cross-attention reads, if the model has any. Return a status. */
int32_t cache_images(lmcast_model *model);

#endif
