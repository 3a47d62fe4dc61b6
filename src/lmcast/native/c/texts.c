/* The calls of lmcast.h that take a text outside a chat: tokenizing, feeding and embedding it. */
#include <stdlib.h>
#include <string.h>

#include "errors.h"
#include "frames.h"
#include "tokenizer.h"

/* How a text is embedded with one of the model's prompts. The first is for none, and so the default. */
typedef struct {
    int64_t name, pooled_from;
    Range frame, before, after, if_empty; /* the last three are tokens */
} Embedding;

int32_t lmcast_tokenize(const lmcast_model *model, const char *text, int32_t bytes, int32_t special, int32_t *tokens,
                        int32_t room) {
    if (!model) return bad_argument();
    if (refuse(model, standalone.no_tokenizer)) return LMCAST_UNSUPPORTED;
    int32_t count = tokenize(ITEMS(model, standalone.tokenizer), text, bytes, special, tokens, room);
    return count == LMCAST_BAD_ARGUMENT ? bad_argument() : count;
}

int32_t lmcast_feed_text(lmcast_model *model, const char *text, int32_t bytes, int32_t special) {
    if (!model) return bad_argument();
    int32_t length = model->info.length, *tokens = model->tokens + length, room = model->info.context - length;
    int32_t opening = length ? 0 : (int32_t)COUNT(int32_t, standalone.opening_tokens);
    if (check_bytes(model, bytes) || check_length(model, opening)) return LMCAST_FULL;
    memcpy(tokens, ITEMS(model, standalone.opening_tokens), (size_t)opening * sizeof *tokens);
    int32_t count = lmcast_tokenize(model, text, bytes, special, tokens + opening, room - opening);
    if (count < 0) return count;
    if (check_length(model, (int64_t)length + opening + count)) return LMCAST_FULL;
    int32_t doubled = opening == 1 && count && tokens[0] == tokens[1]; /* the text has its own BOS */
    return lmcast_feed_tokens(model, tokens + doubled, opening + count - doubled);
}

static const Embedding *find_embedding(const lmcast_model *model, const char *prompt) {
    const Embedding *embeddings = ITEMS(model, standalone.embeddings);
    for (int64_t i = 1; prompt && i < COUNT(Embedding, standalone.embeddings); i++)
        if (!strcmp(prompt, (const char *)model->data + embeddings[i].name)) return &embeddings[i];
    return prompt ? NULL : embeddings;
}

static int32_t tokenize_passage(const lmcast_model *model, const Embedding *embedding, Text text, Buffer *tokens) {
    Buffer characters = {0};
    int32_t status =
        render_frame(model, embedding->frame, &(Slots){.of[SLOT_QUESTION] = text, .of[SLOT_RAW] = text}, &characters);
    append(tokens, ITEMS(model, embedding->before), (size_t)embedding->before.size);
    if (!status) status = tokenize_characters(ITEMS(model, standalone.tokenizer), &characters, tokens);
    append(tokens, ITEMS(model, embedding->after), (size_t)embedding->after.size);
    if (!tokens->size) append(tokens, ITEMS(model, embedding->if_empty), (size_t)embedding->if_empty.size);
    free(characters.bytes);
    return status ? status : tokens->failed ? LMCAST_NO_MEMORY : tokens->size ? 0 : bad_argument();
}

int32_t lmcast_embed(lmcast_model *model, const char *text, int32_t bytes, const char *prompt, float *vector) {
    if (!model || !vector || bytes < 0 || (bytes && !text)) return bad_argument();
    if (refuse(model, standalone.no_embedding)) return LMCAST_UNSUPPORTED;
    const Embedding *embedding = find_embedding(model, prompt);
    if (!embedding) return fail(LMCAST_BAD_ARGUMENT, "this model has no prompt named \"%s\"", prompt);
    if (check_bytes(model, bytes)) return LMCAST_FULL;
    Text passage = {bytes ? text : "", (size_t)bytes};
    if (!is_utf8(passage)) return LMCAST_BAD_TEXT;
    Buffer tokens = {0};
    int32_t status = tokenize_passage(model, embedding, passage, &tokens),
            count = (int32_t)(tokens.size / sizeof(int32_t));
    if (!status) status = replace_tokens(model, (int32_t *)tokens.bytes, count);
    free(tokens.bytes);
    if (status) return status;
    forget_state(model);
    model->pooled_from = embedding->pooled_from < count ? (int32_t)embedding->pooled_from : count - 1;
    status = compute_to(model, count, true);
    if (!status) memcpy(vector, result_of(model), (size_t)model->info.dimensions * sizeof *vector);
    return status;
}
