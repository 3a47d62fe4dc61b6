/* Opens a bundle without Python. */
#include "model.h"

#include <stdlib.h>
#include <string.h>

#include "cores.h"
#include "devices.h"
#include "pool.h"
#include "profile.h"
#include "system.h"

int32_t lmcast_abi(void) { return LMCAST_ABI; }

uint64_t lmcast_session_layout(void) { return standalone.layout; }

const char *lmcast_error(int32_t status) {
    switch (status) {
    case LMCAST_BAD_ARGUMENT: return "an argument is null or out of range";
    case LMCAST_NO_MEMORY: return "memory or threads have run out";
    case LMCAST_UNREADABLE: return "cannot read weights.bin, native.bin or the device's files in that folder";
    case LMCAST_DAMAGED: return "the bundle is damaged, or is not this library's; copy it again";
    case LMCAST_WRONG_CPU: return "this CPU lacks the bundle's instructions; compile it with another --target";
    case LMCAST_NEEDS_PYTHON: return "the bundle has shards or a device that is not in C, and so runs only from Python";
    case LMCAST_FULL: return "the sequence would pass the context, or the bundle's --images";
    case LMCAST_NO_LOGITS: return "there are no finite logits; feed something, and then step";
    case LMCAST_NOT_FINITE: return "the model's results are not finite; compile it with --kv f32, or else --quant f32";
    case LMCAST_NO_DEVICE: return device_error(status, "the device's library cannot be loaded");
    case LMCAST_WRONG_DEVICE: return device_error(status, "the library is of another device or version");
    case LMCAST_DEVICE_FAILED: return device_error(status, "the device has failed");
    default: return status < 0 ? "an unknown error" : "no error";
    }
}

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
    };

    if (!(model->data = malloc((size_t)s->data_file.size))) return LMCAST_NO_MEMORY;
    int32_t status = read_file(folder, "native.bin", s->data_file, model->data, NULL, NULL);
    if (!status && options->profile) status = start_profile(model);
    if (!status) status = choose_sizes(model, options);
    if (status) return status;
    for (int i = 0; i < LMCAST_BUFFERS; i++)
        if (!(model->buffers[i] = allocate_zeros((size_t)model->sizes[i]))) return LMCAST_NO_MEMORY;
    model->tokens = calloc((size_t)model->info.context, sizeof(int32_t));
    model->images = calloc((size_t)s->most_images + 1, sizeof(Image));
    if (!model->tokens || !model->images) return LMCAST_NO_MEMORY;

    status = read_file(folder, "weights.bin", s->weights_file, model->buffers[LMCAST_WEIGHTS], NULL, NULL);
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
    if (!folder || !options || !opened || options->threads < 0 || options->threads > MAX_THREADS) return LMCAST_BAD_ARGUMENT;
    if (options->context < 0 || options->memory < 0) return LMCAST_BAD_ARGUMENT;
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
    for (int i = 0; i < LMCAST_BUFFERS; i++) free_zeros(model->buffers[i], (size_t)model->sizes[i]);
    free(model->state_offsets);
    free(model->times);
    free(model->data);
    free(model->tokens);
    free(model->images);
    free(model);
}

const lmcast_info *lmcast_describe(const lmcast_model *model) { return model ? &model->info : NULL; }

int32_t lmcast_is_end(const lmcast_model *model, int32_t token) {
    if (!model || token < 0 || token >= compiled.vocabulary) return LMCAST_BAD_ARGUMENT;
    const int32_t *ends = (const int32_t *)(model->data + standalone.end_tokens.start);
    for (int64_t i = 0; i < standalone.end_tokens.size / 4; i++)
        if (ends[i] == token) return 1;
    return 0;
}

int32_t lmcast_token_bytes(const lmcast_model *model, int32_t token, const char **bytes) {
    if (!model || !bytes || token < 0 || token >= compiled.vocabulary) return LMCAST_BAD_ARGUMENT;
    const int32_t *starts = (const int32_t *)(model->data + standalone.token_starts.start);
    *bytes = (const char *)model->data + standalone.token_bytes.start + starts[token];
    return starts[token + 1] - starts[token];
}
