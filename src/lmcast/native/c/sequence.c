/* Feeds, rewinds, steps and samples the one sequence of lmcast.h. It is in slot 0, and its block tables are fixed. */
#include <math.h>
#include <stdlib.h>

#include "errors.h"
#include "model.h"

/* A later prompt may differ from this one in so many last tokens, which open the answer. Python's
 * saved states leave out as many. */
#define OPENING_TOKENS 16

/* Tokenizing takes about 50 bytes for each of the text's, so a text that cannot fit is refused first.
 * Hardly any token is longer than this. */
#define MOST_TOKEN_BYTES 128

int32_t check_length(const lmcast_model *model, int64_t length) {
    if (length <= model->info.context) return 0;
    return fail(LMCAST_FULL, "the sequence would pass the context of %d tokens, with %lld", model->info.context,
                (long long)length);
}

int32_t check_bytes(const lmcast_model *model, int32_t bytes) {
    if (bytes / MOST_TOKEN_BYTES <= model->info.context) return 0;
    return fail(LMCAST_FULL, "the sequence would pass the context of %d tokens, with a text of %d bytes",
                model->info.context, bytes);
}

int32_t lmcast_restart(lmcast_model *model, int32_t adapter) {
    if (!model || adapter < 0 || adapter > standalone.adapter_count) return bad_argument();
    lmcast_rewind(model, 0);
    forget_state(model);
    model->adapter = adapter;
    model->chat.size = 0, model->info.turns = 0, model->skips_thought = false;
    return 0;
}

void forget_state(lmcast_model *model) {
    model->computed = model->valid = model->snapshot_length = 0, model->has_logits = false;
}

int32_t lmcast_rewind(lmcast_model *model, int32_t length) {
    if (!model || length < 0 || length > model->info.length) return bad_argument();
    const Image *cut = image_at(model, length);
    if (cut && cut->start < length) return bad_argument();
    while (model->image_count && model->images[model->image_count - 1].start >= length) {
        free(model->images[--model->image_count].rows);
        if (has_entry(ENTRY_CROSS)) forget_state(model); /* the rows before the first image saw them all */
    }
    if (length < model->info.length) model->has_logits = false;
    if (length < model->valid) model->valid = length;
    if (length < model->snapshot_length) model->snapshot_length = 0;
    model->info.length = length;
    return 0;
}

int32_t check_tokens(const int32_t *tokens, int32_t count) {
    int64_t placeholder = standalone.results ? standalone.placeholder : -1; /* only pixels fill one */
    for (int32_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= compiled.vocabulary || tokens[i] == placeholder) return bad_argument();
    return 0;
}

int32_t lmcast_feed_tokens(lmcast_model *model, const int32_t *tokens, int32_t count) {
    if (!model || count < 0 || (count && !tokens)) return bad_argument();
    if (check_length(model, (int64_t)model->info.length + count)) return LMCAST_FULL;
    if (check_tokens(tokens, count)) return bad_argument();
    for (int32_t i = 0; i < count; i++) model->tokens[model->info.length++] = tokens[i];
    model->has_logits &= !count;
    return 0;
}

int32_t shared_length(const lmcast_model *model, const int32_t *tokens, int32_t count) {
    int32_t length = 0, most = model->image_count ? model->images[0].start : model->info.length;
    while (length < count && length < most && tokens[length] == model->tokens[length]) length++;
    return length;
}

int32_t replace_tokens(lmcast_model *model, const int32_t *tokens, int32_t count) {
    if (check_length(model, count)) return LMCAST_FULL;
    if (check_tokens(tokens, count)) return bad_argument();
    int32_t shared = shared_length(model, tokens, count);
    lmcast_rewind(model, shared);
    return lmcast_feed_tokens(model, tokens + shared, count - shared);
}

/* Return the nearest place at or before a position where a step may begin or end. The rows of an image
 * that see each other must share a step. */
static int32_t boundary_before(const lmcast_model *model, int32_t position) {
    const Image *image = standalone.is_bidirectional ? image_at(model, position) : NULL;
    return image ? image->start : position;
}

/* Take the state back to a length. A ring or recurrent state goes further, to the snapshot or the start. */
static void go_back(lmcast_model *model, int32_t length) {
    if (model->snapshot_length > length) model->snapshot_length = 0;
    if (standalone.loses_state) {
        length = model->snapshot_length;
        restore_snapshot(model);
    }
    model->computed = model->valid = length;
    model->has_logits = false;
}

int32_t compute_to(lmcast_model *model, int32_t length, bool wants_result) {
    bool is_long = standalone.long_rope_length && model->info.length > standalone.long_rope_length;
    if (is_long != model->is_long) forget_state(model); /* LongRoPE switches */
    model->is_long = is_long;
    int32_t start = length - wants_result < model->valid ? length - wants_result : model->valid;
    if (start < model->computed) go_back(model, boundary_before(model, start));
    int32_t status = model->computed ? 0 : cache_images(model), most = (int32_t)standalone.most_rows[ENTRY_STEP];
    while (!status && model->computed < length) {
        int32_t end = boundary_before(model, length - model->computed < most ? length : model->computed + most);
        fill_step(model, model->computed, end, is_long);
        status = run_entry(model, ENTRY_STEP, end - model->computed, wants_result && end == length);
        model->computed = model->valid = end;
    }
    /* A NaN in any layer reaches every value of the result. */
    if (!status && wants_result && !isfinite(*result_of(model))) status = LMCAST_NOT_FINITE;
    if (status) forget_state(model); /* it may be half written */
    return status;
}

int32_t resume_length(const lmcast_model *model) {
    int32_t length = model->info.length - (standalone.loses_state ? OPENING_TOKENS : 1);
    return length > 0 ? length - length % PREFIX_BLOCK : 0;
}

int32_t require_generator(void) {
    return standalone.pools ? fail(LMCAST_UNSUPPORTED, "this model embeds or reranks texts, and does not generate") : 0;
}

int32_t lmcast_step(lmcast_model *model) {
    if (!model) return bad_argument();
    if (require_generator()) return LMCAST_UNSUPPORTED;
    if (!model->info.length) return LMCAST_NO_LOGITS;
    int32_t status = model->has_logits ? 0 : compute_to(model, model->info.length, true);
    model->has_logits = !status;
    return status;
}

float *lmcast_logits(lmcast_model *model) { return model && model->has_logits ? result_of(model) : NULL; }

int32_t lmcast_sample(lmcast_model *model, double temperature, int32_t top_k, double top_p, double min_p,
                      double uniform) {
    bool are_probabilities = top_p >= 0 && top_p <= 1 && min_p >= 0 && min_p <= 1 && uniform >= 0 && uniform < 1;
    if (!model || !(temperature >= 0) || top_k < 0 || !are_probabilities) return bad_argument();
    float *logits = lmcast_logits(model);
    if (!logits) return LMCAST_NO_LOGITS;
    const int32_t *suppressed = ITEMS(model, standalone.suppressed_tokens);
    for (int64_t i = 0; i < COUNT(int32_t, standalone.suppressed_tokens); i++) logits[suppressed[i]] = -INFINITY;
    int32_t token = lmcast_session_sample(model->session, 0, temperature, top_k, top_p, min_p, uniform);
    return token < 0 ? LMCAST_NO_LOGITS : token;
}
