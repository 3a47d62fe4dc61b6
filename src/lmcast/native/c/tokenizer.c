/* Walks a tokenizer's list of steps. Each rewrites or splits a piece of text and hands the result to
 * the next, and the last gives tokens. The steps that split are here too, as they call the next. */
#include "tokenizer.h"

#include <stdlib.h>

#include "lmcast.h"
#include "steps.h"

static void run(Stage *stage, Piece piece);

/* The values of a step's classes, and the flags below the id in an added token's value. */
enum { IS_SPACE = 1, IS_WORD = 2 };
enum { IS_SPECIAL = 1, IS_SINGLE_WORD = 2, STRIPS_LEFT = 4, STRIPS_RIGHT = 8, ADDED_FLAGS = 4 };

static bool is_of(const Stage *stage, Piece piece, size_t at, uint32_t class) {
    return at < piece.count && class_of(stage, piece.at[at]) == class;
}

static void find_added(Stage *stage, Piece piece) {
    size_t done = 0;
    for (size_t at = 0, length; at < piece.count; at += length ? length : 1) {
        uint32_t token = 0, flags = 0;
        if (!(length = longest_word(stage, 0, part(piece, at, piece.count), &token))) continue;
        size_t start = at, end = at + length;
        for (size_t i = start; i < end; i++) flags |= piece.at[i];
        if (token & IS_SPECIAL && flags & PLAIN) continue;
        if (token & IS_SINGLE_WORD && (is_of(stage, piece, start - 1, IS_WORD) || is_of(stage, piece, end, IS_WORD)))
            continue;
        while (token & STRIPS_LEFT && start > done && is_of(stage, piece, start - 1, IS_SPACE)) start--;
        if (token & STRIPS_RIGHT && end < done) end = done;
        while (token & STRIPS_RIGHT && is_of(stage, piece, end, IS_SPACE)) end++;
        if (done < start) run(stage + 1, part(piece, done, start));
        push(stage->tokens, token >> ADDED_FLAGS);
        done = end;
    }
    run(stage + 1, part(piece, done, piece.count));
}

/* Matches and the gaps between them are delimiters or text. The options say which neighbours join. */
static void split(Stage *stage, Piece piece) {
    Search search = start_search(stage, piece);
    size_t start = 0; /* of the parts that have joined so far, up to `at` */
    bool was_delimiter = false;
    for (size_t at = 0; at < piece.count;) {
        if (at == search.end) next_match(stage, &search);
        bool is_match = at == search.start, is_delimiter = is_match != HAS(stage, INVERTS);
        bool joins = is_delimiter == was_delimiter ? HAS(stage, JOINS_ALIKE)
                     : is_delimiter                ? HAS(stage, JOINS_PREVIOUS)
                                                   : HAS(stage, JOINS_NEXT);
        if (!joins) run(stage + 1, part(piece, start, at)), start = at;
        at = is_match ? search.end : search.start;
        if (is_delimiter && HAS(stage, REMOVES)) start = at;
        was_delimiter = is_delimiter;
    }
    run(stage + 1, part(piece, start, piece.count));
}

static void run(Stage *stage, Piece piece) {
    if (!piece.count) return;
    stage->result.size = 0;
    switch ((StepKind)stage->step->kind) {
    case STEP_ADDED: return find_added(stage, piece);
    case STEP_SPLIT: return split(stage, piece);
    case STEP_BPE: return encode_bpe(stage, piece);
    case STEP_WORDPIECE: return encode_wordpiece(stage, piece);
    case STEP_UNIGRAM: return encode_unigram(stage, piece);
    default: normalise_piece(stage, piece);
    }
    run(stage + 1, (Piece){(uint32_t *)stage->result.bytes, stage->result.size / sizeof(uint32_t)});
}

int32_t add_characters(Buffer *characters, Text text, bool may_be_special) {
    for (uint32_t character; text.size;) {
        text = text_from(text, read_character(text, &character));
        if (character >= CUT_SHORT) return LMCAST_BAD_TEXT;
        push(characters, character | (may_be_special ? 0 : PLAIN) | (characters->size ? 0 : FIRST));
    }
    return characters->failed ? LMCAST_NO_MEMORY : 0;
}

void drop_trailing_space(Buffer *characters) {
    while (characters->size && is_space(((uint32_t *)(characters->bytes + characters->size))[-1] & CODE))
        characters->size -= sizeof(uint32_t);
}

int32_t tokenize_characters(const uint32_t *tables, Buffer *characters, Buffer *tokens) {
    uint32_t count = tables[0];
    Stage *stages = calloc(count, sizeof *stages);
    if (!stages) return LMCAST_NO_MEMORY;
    for (uint32_t i = 0; i < count; i++) stages[i] = (Stage){.step = (const Step *)(tables + 1) + i, tables, tokens};
    run(stages, (Piece){(uint32_t *)characters->bytes, characters->size / sizeof(uint32_t)});
    bool has_failed = tokens->failed;
    for (Stage *stage = stages; stage < stages + count; stage++) {
        has_failed |= stage->result.failed || stage->scratch.failed;
        free(stage->result.bytes), free(stage->scratch.bytes);
    }
    free(stages);
    return has_failed ? LMCAST_NO_MEMORY : 0;
}

int32_t tokenize(const uint32_t *tables, const char *text, int32_t bytes, int32_t special, int32_t *tokens,
                 int32_t room) {
    if (bytes < 0 || room < 0 || (bytes && !text) || (room && !tokens)) return LMCAST_BAD_ARGUMENT;
    Buffer characters = {0}, found = {0};
    int32_t status = add_characters(&characters, (Text){text, (size_t)bytes}, special);
    if (!status) status = tokenize_characters(tables, &characters, &found);
    int32_t count = (int32_t)(found.size / sizeof *tokens);
    if (!status && count && room) memcpy(tokens, found.bytes, (size_t)(count < room ? count : room) * sizeof *tokens);
    free(characters.bytes), free(found.bytes);
    return status ? status : count;
}
