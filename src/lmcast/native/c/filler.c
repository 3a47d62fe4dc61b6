/* Writes the inputs of each entry point. It writes the same bytes as `ir/filler.py`, which explains them. */
#include <string.h>

#include "model.h"

static const Standalone *const s = &standalone;

static void *input(const lmcast_model *model, Entry entry, InputName name) {
    return (uint8_t *)model->buffers[LMCAST_INPUTS] + s->inputs[entry][name];
}

/* Set some rows of an input that has one integer for each row, if the model has that input. */
static void put(const lmcast_model *model, Entry entry, InputName name, int64_t first, int64_t count, int64_t value) {
    for (int64_t row = first; s->inputs[entry][name] >= 0 && row < first + count; row++)
        ((int32_t *)input(model, entry, name))[row] = (int32_t)value;
}

static void put_step(const lmcast_model *model, InputName name, int32_t row, int64_t value) {
    put(model, ENTRY_STEP, name, row, 1, value);
}

static void put_embeddings(const lmcast_model *model, Entry entry, int64_t first, int64_t count, const float *rows) {
    float *embeddings = input(model, entry, INPUT_EMBEDDINGS);
    memcpy(embeddings + first * s->width, rows, (size_t)(count * s->width) * sizeof(float));
}

static void put_adapter(const lmcast_model *model, Entry entry, int64_t rows, int64_t wanted) {
    put(model, entry, INPUT_ADAPTERS, 0, rows, model->adapter);
    put(model, entry, INPUT_WANTED_ADAPTERS, 0, wanted, model->adapter);
}

/* A row sees the latest image, and those straight before it. Before the first image, it sees all. */
static void fill_cross_bounds(const lmcast_model *model, int32_t row, int32_t position) {
    int64_t first = 0, end = model->image_count * s->results, filled = s->results - s->empty_results;
    int32_t seen = 0;
    for (; seen < model->image_count && model->images[seen].start <= position; seen++) {
        if (!seen || model->images[seen].start != model->images[seen - 1].start + 1) first = seen * filled;
        end = (seen + 1) * filled;
    }
    put_step(model, INPUT_FIRSTS, row, first);
    put_step(model, INPUT_LASTS, row, end - 1);
    put_step(model, INPUT_AFTER_IMAGE, row, seen > 0);
}

/* An image's row gets its embedding and, if the model has bounds, sees to the end of that image. */
static void fill_image_row(const lmcast_model *model, int32_t row, int32_t position) {
    const Image *image = image_at(model, position);
    put_step(model, INPUT_GIVEN, row, image != NULL);
    put_step(model, INPUT_FIRSTS, row, s->window && position >= s->window ? position + 1 - s->window : 0);
    put_step(model, INPUT_LASTS, row, image ? image->start + s->results - 1 : position);
    if (image) put_embeddings(model, ENTRY_STEP, row, 1, image->rows + (position - image->start) * s->width);
}

/* An image's rows share one time, and the text after it goes on from the image's largest position. */
static void fill_mrope_positions(const lmcast_model *model, int32_t row, int32_t position) {
    int64_t time = position, index = 0, lines = s->results / s->columns;
    for (int32_t i = 0; i < model->image_count && model->images[i].start <= position; i++) {
        int64_t offset = position - model->images[i].start;
        if (offset < s->results) time -= index = offset;
        else time -= s->results - (lines > s->columns ? lines : s->columns);
    }
    put_step(model, INPUT_ROPE_TIME, row, time);
    put_step(model, INPUT_ROPE_HEIGHT, row, time + index / s->columns);
    put_step(model, INPUT_ROPE_WIDTH, row, time + index % s->columns);
}

/* An encoder's rows are one whole text. `runtime/text_filler.py` writes the same. */
static void fill_text(const lmcast_model *model, int32_t rows) {
    for (int32_t row = 0, counted = 0; row < rows; row++) {
        bool counts = model->tokens[row] != s->padding_token;
        counted += counts;
        put_step(model, INPUT_PLACES, row, s->padding_token < 0 ? row : s->padding_token + counted * counts);
        put_step(model, INPUT_ENDS, row, rows - 1);
        put_step(model, INPUT_FIRSTS, row, s->radius >= 0 && row > s->radius ? row - s->radius : 0);
        put_step(model, INPUT_LASTS, row, s->radius >= 0 && row + s->radius < rows ? row + s->radius : rows - 1);
    }
    if (s->picks_first) put_step(model, INPUT_WANTED, 0, model->pooled_from);
}

void fill_step(const lmcast_model *model, int32_t start, int32_t end, bool is_long) {
    int32_t rows = end - start;
    for (int32_t row = 0; row < rows; row++) {
        put_step(model, INPUT_TOKENS, row, model->tokens[start + row]);
        put_step(model, INPUT_POSITIONS, row, start + row);
        if (s->columns) fill_mrope_positions(model, row, start + row);
        if (has_entry(ENTRY_CROSS)) fill_cross_bounds(model, row, start + row);
        else fill_image_row(model, row, start + row);
    }
    put(model, ENTRY_STEP, INPUT_LONG_ROPE, 0, rows, is_long);
    put_adapter(model, ENTRY_STEP, rows, 1);
    put_step(model, INPUT_WANTED, 0, rows - 1);
    put(model, ENTRY_STEP, INPUT_POOLED_FROM, 0, rows, model->pooled_from);
    if (s->is_encoder) fill_text(model, rows);
}

/* The inputs that place the patches are the same for every image, and are filled at load. */
void fill_tower(const lmcast_model *model, const uint8_t *rgb) {
    const int32_t *picks = (const int32_t *)(model->data + s->picks.start);
    const float *levels = (const float *)(model->data + s->levels.start);
    float *values = input(model, ENTRY_TOWER, INPUT_PIXELS);
    for (int64_t i = 0; i < s->picks.size / 4; i++)
        values[i] = picks[i] ? levels[rgb[picks[i] - 1] * 3 + (picks[i] - 1) % 3] : 0;
    put_adapter(model, ENTRY_TOWER, s->patches, s->results);
}

void fill_cross(const lmcast_model *model, const float *rows, int64_t count, int64_t position) {
    put_embeddings(model, ENTRY_CROSS, 0, count, rows);
    for (int64_t row = 0; row < count; row++) put(model, ENTRY_CROSS, INPUT_POSITIONS, row, 1, position + row);
    put_adapter(model, ENTRY_CROSS, count, 0);
}
