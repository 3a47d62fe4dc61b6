/* Copies a sequence's state: to a snapshot from which it can go on again, or to a file.
 * `docs/contributing/bundle-format.md` describes that file. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "errors.h"
#include "frames.h"
#include "system.h"

#define MAGIC "lmcstate"
#define VERSION 1

typedef struct {
    char magic[8];
    uint64_t version, identity, adapter, is_long, length, computed, skips_thought, chat_bytes;
} Header;

typedef void Visit(void *context, void *bytes, size_t size);

/* Visit the blocks that the row at a position reads. Pages are left out unless they are asked for. */
static void visit_blocks(lmcast_model *model, int64_t position, bool with_pages, Visit *visit, void *context) {
    const StateTensor *tensors = ITEMS(model, standalone.state_tensors);
    for (int64_t i = 0; position && i < COUNT(StateTensor, standalone.state_tensors); i++) {
        const StateTensor *t = &tensors[i];
        if (t->kind == STATE_IMAGES || (t->kind == STATE_PAGES && !with_pages)) continue;
        int64_t first = t->window && position >= t->window ? (position + 1 - t->window) / t->block_size : 0;
        int64_t end = t->kind == STATE_RECURRENT ? 1 : position / t->block_size;
        char *blocks = (char *)model->buffers[LMCAST_STATE] + model->state_offsets[i];
        for (int64_t block = first; block < end; block++)
            visit(context, blocks + block % t->most_blocks * t->block_bytes, (size_t)t->block_bytes);
    }
}

static void to_buffer(void *buffer, void *bytes, size_t size) { append(buffer, bytes, size); }

static void from_memory(void *cursor, void *bytes, size_t size) {
    memcpy(bytes, *(char **)cursor, size);
    *(char **)cursor += size;
}

static void take_snapshot(lmcast_model *model) {
    model->snapshot.size = 0, model->snapshot.failed = false;
    visit_blocks(model, model->computed, false, to_buffer, &model->snapshot);
    model->snapshot_length = model->snapshot.failed ? 0 : model->computed;
}

void restore_snapshot(lmcast_model *model) {
    visit_blocks(model, model->snapshot_length, false, from_memory, &(char *){model->snapshot.bytes});
}

static bool is_on_device(void) { return standalone.device_sizes[1] > 0; }

int32_t keep_snapshot(lmcast_model *model) {
    int32_t length = resume_length(model);
    bool is_past = model->valid == model->computed && model->computed > length; /* so the state there is gone */
    if (!standalone.loses_state || is_on_device() || is_past || length <= model->snapshot_length) return 0;
    int32_t status = compute_to(model, length, false);
    if (!status) take_snapshot(model);
    return status;
}

/* A file that is read or written in parts, each padded to whole words, and their checksum so far. */
typedef struct {
    FILE *file;
    Checksum checksum;
    bool failed;
} StateFile;

static void write_part(void *context, void *bytes, size_t size) {
    StateFile *state = context;
    size_t padding = -size % 8;
    if (size)
        state->failed |=
            fwrite(bytes, 1, size, state->file) != size || fwrite(&(uint64_t){0}, 1, padding, state->file) != padding;
    add_to_checksum(&state->checksum, bytes, size);
}

static void read_part(void *context, void *bytes, size_t size) {
    StateFile *state = context;
    uint64_t rest = 0;
    size_t padding = -size % 8;
    if (size)
        state->failed |=
            fread(bytes, 1, size, state->file) != size || fread(&rest, 1, padding, state->file) != padding || rest;
    if (!state->failed) add_to_checksum(&state->checksum, bytes, size);
}

/* Read a part, of any size, only for its checksum. */
static void skip_part(void *context, void *unused, size_t size) {
    (void)unused;
    for (uint64_t part[512]; size && !((StateFile *)context)->failed;) {
        size_t count = size < sizeof part ? size : sizeof part;
        read_part(context, part, count);
        size -= count;
    }
}

/* Return whether a file holds something other than a saved state, which must not be lost. */
static bool is_foreign(const char *path) {
    char magic[8];
    FILE *file = fopen(path, "rb");
    if (!file) return errno != ENOENT;
    bool is_other = !is_regular(file);
    if (!is_other) is_other = memcmp(magic, MAGIC, fread(magic, 1, sizeof magic, file)) || ferror(file);
    fclose(file);
    return is_other;
}

static int32_t write_state(lmcast_model *model, const char *path, int32_t computed) {
    char *draft;
    StateFile state = {.file = start_draft(path, &draft)};
    if (!state.file) return fail(LMCAST_UNWRITABLE, "cannot write %s: %s", path, strerror(errno));
    Header header = {MAGIC,
                     VERSION,
                     standalone.identity,
                     (uint64_t)model->adapter,
                     model->is_long,
                     (uint64_t)model->info.length,
                     (uint64_t)computed,
                     model->skips_thought,
                     model->chat.size};
    write_part(&state, &header, sizeof header);
    write_part(&state, model->tokens, header.length * sizeof(int32_t));
    write_part(&state, model->chat.bytes, model->chat.size);
    visit_blocks(model, computed, true, write_part, &state);
    write_part(&state, &(uint64_t){state.checksum.sum}, sizeof(uint64_t));
    return finish_draft(state.file, draft, state.failed ? NULL : path)
               ? 0
               : fail(LMCAST_UNWRITABLE, "cannot write %s: %s", path, strerror(errno));
}

int32_t lmcast_save_state(lmcast_model *model, const char *path) {
    if (!model || !path) return bad_argument();
    if (require_generator()) return LMCAST_UNSUPPORTED;
    if (model->image_count) return fail(LMCAST_UNSUPPORTED, "a sequence with images cannot be saved");
    if (is_foreign(path))
        return fail(LMCAST_UNWRITABLE, "%s exists and is not a saved state, so it is left alone", path);
    int32_t length = is_on_device() ? 0 : resume_length(model), status = 0;
    bool had_logits = model->has_logits;
    if (length) {
        /* Only a step to the end shows that the state is finite. A ring or recurrent state is then past
         * the length to save, so it comes back from a snapshot. */
        bool is_ready = had_logits && !standalone.loses_state;
        if (!is_ready) status = compute_to(model, length, false);
        if (!status && standalone.loses_state) take_snapshot(model);
        if (!status) status = lmcast_step(model);
        if (!status && standalone.loses_state) status = compute_to(model, length, false);
    }
    if (!status) status = write_state(model, path, length);
    /* The caller gets its logits back. */
    int32_t stepped = had_logits ? lmcast_step(model) : 0;
    return status ? status : stepped;
}

/* Read the blocks and the checksum at a file's end, and return whether all is as it was written. */
static bool read_blocks(lmcast_model *model, StateFile state, int32_t computed, Visit *visit) {
    visit_blocks(model, computed, true, visit, &state);
    uint64_t expected = state.checksum.sum, stored = 0;
    read_part(&state, &stored, sizeof stored);
    return !state.failed && stored == expected && fgetc(state.file) == EOF;
}

/* Check a whole file, and only then take its content. `tokens` and `chat` are buffers for its parts. */
static int32_t read_state(lmcast_model *model, StateFile *state, const char *path, Buffer *tokens, Buffer *chat) {
    Header h = {0};
    read_part(state, &h, sizeof h);
    if (memcmp(h.magic, MAGIC, sizeof h.magic)) return fail(LMCAST_BAD_STATE, "%s is not a saved state", path);
    if (!state->failed && h.version != VERSION)
        return fail(LMCAST_BAD_STATE, "%s is damaged, or is from a later release", path);
    if (!state->failed && h.identity != standalone.identity)
        return fail(LMCAST_BAD_STATE, "%s was saved from another bundle", path);
    bool is_whole = !state->failed && h.length <= (uint64_t)standalone.longest_context && h.computed <= h.length &&
                    h.computed % PREFIX_BLOCK == 0 && h.adapter <= (uint64_t)standalone.adapter_count &&
                    !(h.computed && is_on_device());
    if (is_whole && check_length(model, (int64_t)h.length)) return LMCAST_FULL;

    /* The first reading checks everything, and changes nothing in the model. */
    if (is_whole && extend(tokens, h.length * sizeof(int32_t))) read_part(state, tokens->bytes, tokens->size);
    for (uint64_t word; is_whole && !state->failed && !chat->failed && chat->size < h.chat_bytes;) {
        read_part(state, &word, sizeof word);
        append(chat, &word, sizeof word);
    }
    if (tokens->failed || chat->failed) return LMCAST_NO_MEMORY;
    fpos_t blocks;
    int32_t length = (int32_t)h.length, computed = (int32_t)h.computed;
    is_whole = is_whole && !fgetpos(state->file, &blocks) && read_blocks(model, *state, computed, skip_part);
    int32_t turns = is_whole ? count_turns(text_of(chat)) : -1;
    if (turns < 0 || check_tokens((int32_t *)tokens->bytes, length))
        return fail(LMCAST_BAD_STATE, "%s is damaged", path);

    forget_state(model); /* if this reading fails, the sequence stays as it was, and is computed again */
    if (fsetpos(state->file, &blocks) || !read_blocks(model, *state, computed, read_part))
        return fail(LMCAST_BAD_STATE, "%s has changed while it was read", path);
    lmcast_restart(model, (int32_t)h.adapter);
    lmcast_feed_tokens(model, (int32_t *)tokens->bytes, length);
    model->computed = model->valid = computed, model->is_long = h.is_long;
    Buffer old = model->chat;
    model->chat = *chat, *chat = old, model->info.turns = turns, model->skips_thought = h.skips_thought;
    if (standalone.loses_state) take_snapshot(model);
    return 0;
}

int32_t lmcast_load_state(lmcast_model *model, const char *path) {
    if (!model || !path) return bad_argument();
    if (require_generator()) return LMCAST_UNSUPPORTED;
    StateFile state = {.file = fopen(path, "rb")};
    if (!state.file) return fail(LMCAST_BAD_STATE, "cannot read %s: %s", path, strerror(errno));
    Buffer tokens = {0}, chat = {0};
    int32_t status = read_state(model, &state, path, &tokens, &chat);
    fclose(state.file), free(tokens.bytes), free(chat.bytes);
    return status;
}
