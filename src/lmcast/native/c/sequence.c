/* Feeds, steps and samples the one sequence of lmcast.h. It is in slot 0, and its block tables are fixed. */
#include <math.h>
#include <stdlib.h>

#include "model.h"

int32_t lmcast_restart(lmcast_model *model, int32_t adapter) {
    if (!model || adapter < 0 || adapter > standalone.adapter_count) return LMCAST_BAD_ARGUMENT;
    while (model->image_count) free(model->images[--model->image_count].rows);
    model->adapter = adapter;
    model->info.length = model->computed = 0;
    return 0;
}

int32_t lmcast_feed_tokens(lmcast_model *model, const int32_t *tokens, int32_t count) {
    if (!model || count < 0 || (count && !tokens)) return LMCAST_BAD_ARGUMENT;
    if (count > model->info.context - model->info.length) return LMCAST_FULL;
    int64_t placeholder = standalone.results ? standalone.placeholder : -1; /* only pixels fill one */
    for (int32_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= compiled.vocabulary || tokens[i] == placeholder) return LMCAST_BAD_ARGUMENT;
    for (int32_t i = 0; i < count; i++) model->tokens[model->info.length++] = tokens[i];
    return 0;
}

/* Return where the next step ends. The rows of an image that see each other must share a step. */
static int32_t end_of_step(const lmcast_model *model) {
    int32_t length = model->info.length, most = (int32_t)standalone.most_rows[ENTRY_STEP];
    int32_t end = length - model->computed < most ? length : model->computed + most;
    const Image *image = standalone.is_bidirectional ? image_at(model, end) : NULL;
    return image ? image->start : end;
}

int32_t lmcast_step(lmcast_model *model) {
    if (!model) return LMCAST_BAD_ARGUMENT;
    int32_t length = model->info.length;
    if (!length) return LMCAST_NO_LOGITS;
    if (model->computed == length) return 0;
    bool is_long = standalone.long_rope_length && length > standalone.long_rope_length;
    if (is_long && model->computed <= standalone.long_rope_length) model->computed = 0; /* LongRoPE switches */
    int32_t status = model->computed ? 0 : cache_images(model);
    while (!status && model->computed < length) {
        int32_t end = end_of_step(model);
        fill_step(model, model->computed, end, is_long);
        status = run_entry(model, ENTRY_STEP, end - model->computed, end == length);
        model->computed = end;
    }
    if (!status && isfinite(*lmcast_logits(model))) return 0; /* a NaN in any layer reaches every logit */
    model->computed = 0; /* the state may be half written */
    return status ? status : LMCAST_NOT_FINITE;
}

float *lmcast_logits(lmcast_model *model) {
    if (!model || !model->computed || model->computed < model->info.length) return NULL;
    return (float *)((uint8_t *)model->buffers[compiled.logits.buffer] + compiled.logits.offset);
}

int32_t lmcast_sample(lmcast_model *model, double temperature, int32_t top_k, double top_p, double min_p,
                      double uniform) {
    bool are_probabilities = top_p >= 0 && top_p <= 1 && min_p >= 0 && min_p <= 1 && uniform >= 0 && uniform < 1;
    if (!model || !(temperature >= 0) || top_k < 0 || !are_probabilities) return LMCAST_BAD_ARGUMENT;
    float *logits = lmcast_logits(model);
    if (!logits) return LMCAST_NO_LOGITS;
    const int32_t *suppressed = (const int32_t *)(model->data + standalone.suppressed_tokens.start);
    for (int64_t i = 0; i < standalone.suppressed_tokens.size / 4; i++) logits[suppressed[i]] = -INFINITY;
    int32_t token = lmcast_session_sample(model->session, 0, temperature, top_k, top_p, min_p, uniform);
    return token < 0 ? LMCAST_NO_LOGITS : token;
}
