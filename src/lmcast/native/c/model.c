/* Opens a bundle without Python. */
#include "model.h"

#include <stdlib.h>
#include <string.h>

#include "cores.h"
#include "devices.h"
#include "errors.h"
#include "pool.h"
#include "profile.h"
#include "sharing.h"
#include "system.h"

int32_t lmcast_abi(void) { return LMCAST_ABI; }

uint64_t lmcast_session_layout(void) { return standalone.layout; }

static SharedFile data = {.is_locked = ATOMIC_FLAG_INIT}, weights = {.is_locked = ATOMIC_FLAG_INIT};

static int32_t load(lmcast_model *model, const char *folder, const lmcast_options *options) {
    const Standalone *s = &standalone;
    const Target *target = compiled.targets;
    while (target->name && lmcast_session_lacking(target->name)) target++;
    if (!target->name) return LMCAST_WRONG_CPU;
    model->info = (lmcast_info){
        .target = target->name,
        .vocabulary = (int32_t)compiled.vocabulary,
        .adapters = (int32_t)s->adapter_count,
        .image_width = (int32_t)s->image_width,
        .image_height = (int32_t)s->image_height,
        .image_length = has_entry(ENTRY_CROSS) ? 1 : (int32_t)s->results,
        .dimensions = (int32_t)s->dimensions,
    };

    int32_t status = share_file(&data, folder, "native.bin", s->data_file, (void **)&model->data);
    if (!status && options->profile) status = start_profile(model);
    if (!status) status = choose_sizes(model, options, weights.users > 0);
    if (status) return status;
    for (int i = LMCAST_INPUTS; i < LMCAST_BUFFERS; i++)
        if (!(model->buffers[i] = allocate_zeros((size_t)model->sizes[i]))) return LMCAST_NO_MEMORY;
    model->tokens = calloc((size_t)model->info.context, sizeof(int32_t));
    model->images = calloc((size_t)s->most_images + 1, sizeof(Image));
    if (!model->tokens || !model->images) return LMCAST_NO_MEMORY;

    status = share_file(&weights, folder, "weights.bin", s->weights_file, &model->buffers[LMCAST_WEIGHTS]);
    if (status) return status;
    uint8_t *inputs = model->buffers[LMCAST_INPUTS];
    const Fill *fills = (const Fill *)(model->data + s->fills.start);
    for (const Fill *fill = fills; fill < fills + s->fills.size / sizeof *fills; fill++)
        memcpy(inputs + fill->offset, model->data + fill->range.start, (size_t)fill->range.size);

    int32_t threads = options->threads ? options->threads : default_threads("");
    if (threads > MAX_THREADS) threads = MAX_THREADS;
    if (!(model->session = lmcast_session_open(target->name, model->buffers, threads))) return LMCAST_NO_MEMORY;
    lmcast_session_place_state(model->session, model->state_offsets);
    return open_device(model, folder, options->device, threads);
}

int32_t lmcast_open(const char *folder, int32_t threads, lmcast_model **opened) {
    return lmcast_open_with(folder, &(lmcast_options){.threads = threads}, opened);
}

int32_t lmcast_open_with(const char *folder, const lmcast_options *options, lmcast_model **opened) {
    if (!folder || !options || !opened || options->threads < 0 || options->threads > MAX_THREADS) return bad_argument();
    if (options->context < 0 || options->memory < 0) return bad_argument();
    if (!standalone.runs_from_c) return LMCAST_NEEDS_PYTHON;
    lmcast_model *model = calloc(1, sizeof *model);
    int32_t status = model ? load(model, folder, options) : LMCAST_NO_MEMORY;
    if (status) lmcast_close(model);
    else *opened = model;
    return status;
}

void lmcast_close(lmcast_model *model) {
    if (!model) return;
    lmcast_restart(model, 0);
    close_device(model);
    lmcast_session_close(model->session);
    for (int i = LMCAST_INPUTS; i < LMCAST_BUFFERS; i++) free_zeros(model->buffers[i], (size_t)model->sizes[i]);
    release_file(&weights, standalone.weights_file, model->buffers[LMCAST_WEIGHTS]);
    release_file(&data, standalone.data_file, model->data);
    free(model->state_offsets);
    free(model->times);
    free(model->snapshot.bytes);
    free(model->chat.bytes);
    free(model->tokens);
    free(model->images);
    free(model);
}

const lmcast_info *lmcast_describe(const lmcast_model *model) { return model ? &model->info : NULL; }

bool is_among(const lmcast_model *model, Range tokens, int32_t token) {
    for (int64_t i = 0; i < COUNT(int32_t, tokens); i++)
        if (((const int32_t *)ITEMS(model, tokens))[i] == token) return true;
    return false;
}

int32_t lmcast_is_end(const lmcast_model *model, int32_t token) {
    if (!model || token < 0 || token >= compiled.vocabulary) return bad_argument();
    return is_among(model, standalone.end_tokens, token);
}

int32_t lmcast_token_bytes(const lmcast_model *model, int32_t token, const char **bytes) {
    if (!model || !bytes || token < 0 || token >= compiled.vocabulary) return bad_argument();
    const int32_t *starts = (const int32_t *)(model->data + standalone.token_starts.start);
    *bytes = (const char *)model->data + standalone.token_bytes.start + starts[token];
    return starts[token + 1] - starts[token];
}
