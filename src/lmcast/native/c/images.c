/* The images in a sequence: running the tower on them, and caching them for cross-attention. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "errors.h"
#include "model.h"

static const Standalone *const s = &standalone;

int32_t lmcast_feed_pixels(lmcast_model *model, const uint8_t *rgb, int32_t width, int32_t height) {
    if (!model || !rgb || !s->results || width != s->image_width || height != s->image_height) return bad_argument();
    lmcast_info *info = &model->info;
    if (check_length(model, (int64_t)info->length + info->image_length)) return LMCAST_FULL;
    if (model->image_count == s->most_images)
        return fail(LMCAST_FULL, "a sequence has at most %d images; compile with a higher --images",
                    (int)s->most_images);
    size_t size = (size_t)(s->results * s->width) * sizeof(float);
    float *rows = malloc(size);
    if (!rows) return LMCAST_NO_MEMORY;

    fill_tower(model, rgb);
    int32_t status = run_entry(model, ENTRY_TOWER, s->patches, s->results);
    memcpy(rows, (uint8_t *)model->buffers[LMCAST_OUTPUTS] + s->tower_results, size);
    for (int64_t row = 0; !status && row < s->results; row++)
        if (!isfinite(rows[row * s->width])) status = LMCAST_NOT_FINITE;
    if (status) {
        free(rows);
        return status;
    }

    model->images[model->image_count++] = (Image){info->length, rows};
    for (int32_t i = 0; i < info->image_length; i++)
        model->tokens[info->length++] = (int32_t)(has_entry(ENTRY_CROSS) ? s->placeholder : s->filler);
    model->has_logits = false;
    if (has_entry(ENTRY_CROSS)) forget_state(model); /* the rows before the first image see them all */
    return 0;
}

const Image *image_at(const lmcast_model *model, int32_t position) {
    for (const Image *image = model->images; image < model->images + model->image_count; image++)
        if (image->start <= position && position < image->start + model->info.image_length) return image;
    return NULL;
}

/* Store the keys and values of some of the tower's results, from `position` of cross-attention's cache. */
static int32_t cache_rows(lmcast_model *model, const float *rows, int64_t count, int64_t position) {
    int64_t most = s->most_rows[ENTRY_CROSS];
    int32_t status = 0;
    for (int64_t first = 0; !status && first < count; first += most) {
        int64_t chunk = count - first < most ? count - first : most;
        fill_cross(model, rows + first * s->width, chunk, position + first);
        status = run_entry(model, ENTRY_CROSS, chunk, 0);
    }
    return status;
}

/* The rows that come from empty tiles go last, after the other rows of all the images. */
int32_t cache_images(lmcast_model *model) {
    int64_t filled = s->results - s->empty_results, count = has_entry(ENTRY_CROSS) ? model->image_count : 0;
    int32_t status = 0;
    for (int64_t i = 0; !status && i < count; i++) {
        const float *rows = model->images[i].rows;
        status = cache_rows(model, rows, filled, i * filled);
        if (!status)
            status =
                cache_rows(model, rows + filled * s->width, s->empty_results, count * filled + i * s->empty_results);
    }
    return status;
}
