/* The steps of a tokenizer that rewrite characters. */
#include <stdlib.h>

#include "steps.h"

static void put_string(Stage *stage, uint32_t index, uint32_t replaced) {
    Piece text = string(stage, index);
    for (size_t i = 0; i < text.count; i++)
        push(&stage->result, text.at[i] == SAME ? replaced : text.at[i] | (replaced & FLAGS));
}

static void put_piece(Stage *stage, Piece piece) { append(&stage->result, piece.at, piece.count * sizeof *piece.at); }

static void map(Stage *stage, Piece piece) {
    for (size_t i = 0; i < piece.count; i++) put_string(stage, class_of(stage, piece.at[i]), piece.at[i]);
}

static void replace(Stage *stage, Piece piece) {
    Search search = start_search(stage, piece);
    for (size_t done = 0; done < piece.count; done = search.end) {
        bool has_match = next_match(stage, &search);
        put_piece(stage, part(piece, done, search.start));
        if (has_match) put_string(stage, 0, piece.at[search.end - 1]);
    }
}

static void prepend(Stage *stage, Piece piece) {
    bool is_there = HAS(stage, ONCE) && (*piece.at & CODE) == *string(stage, 0).at;
    if (!is_there && (*piece.at & FIRST || !HAS(stage, AT_START))) put_string(stage, 0, *piece.at);
    put_piece(stage, piece);
}

static void to_bytes(Stage *stage, Piece piece) {
    for (size_t i = 0; i < piece.count; i++) {
        uint8_t bytes[4];
        for (size_t j = 0, size = write_character(piece.at[i] & CODE, bytes); j < size; j++)
            push(&stage->result, TABLE(stage, numbers)[bytes[j]] | (piece.at[i] & FLAGS));
    }
}

static int compare_keys(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

/* Sort each run of combining marks by their classes. A key holds the class, the place and the mark. */
static void order(Stage *stage, Piece piece) {
    uint64_t *keys = zeroed_scratch(stage, piece.count * sizeof *keys);
    for (size_t at = 0; keys && at < piece.count;) {
        size_t count = 0;
        for (uint64_t class; at < piece.count && (class = class_of(stage, piece.at[at])); at++)
            keys[count++] = class << 56 | (uint64_t)at << 24 | piece.at[at];
        if (count > 1) qsort(keys, count, sizeof *keys, compare_keys);
        for (size_t i = 0; i < count; i++) push(&stage->result, keys[i] & (CODE | FLAGS));
        if (at < piece.count) push(&stage->result, piece.at[at++]);
    }
}

static void compose(Stage *stage, Piece piece) {
    uint32_t *result = extend(&stage->result, piece.count * sizeof *result), *starter = NULL, *end = result,
             last_class = 0;
    for (size_t i = 0; result && i < piece.count; i++) {
        uint32_t character = piece.at[i], class = class_of(stage, character);
        bool reaches = starter && (starter == end - 1 || last_class < class);
        uint32_t composed = reaches ? pair_value(stage, *starter & CODE, character & CODE) : NONE;
        if (composed != NONE) {
            *starter = composed | ((*starter | character) & FLAGS);
            continue;
        }
        if (!(last_class = class)) starter = end;
        *end++ = character;
    }
    if (result) stage->result.size = (size_t)(end - result) * sizeof *result;
}

/* Replace a whole piece by the string of the shortest word that it begins with, if there is one. */
static bool replace_by_prefix(Stage *stage, Piece piece) {
    uint32_t found = NONE;
    for (size_t length = 1; length <= piece.count && found == NONE; length++)
        found = word_value(stage, part(piece, 0, length));
    if (found != NONE) put_string(stage, found, *piece.at);
    return found != NONE;
}

/* As `tokenizers` applies SentencePiece's map: to a short grapheme cluster, or else to its characters. */
static void map_clusters(Stage *stage, Piece piece) {
    for (Search search = start_search(stage, piece); next_match(stage, &search);) {
        size_t size = 0;
        for (size_t i = search.start; i < search.end; i++) size += write_character(piece.at[i] & CODE, (uint8_t[4]){0});
        if (size < 6 && replace_by_prefix(stage, part(piece, search.start, search.end))) continue;
        for (size_t i = search.start; i < search.end; i++)
            if (!replace_by_prefix(stage, part(piece, i, i + 1))) push(&stage->result, piece.at[i]);
    }
}

void normalise_piece(Stage *stage, Piece piece) {
    switch (stage->step->kind) {
    case STEP_MAP: map(stage, piece); break;
    case STEP_REPLACE: replace(stage, piece); break;
    case STEP_PREPEND: prepend(stage, piece); break;
    case STEP_BYTES: to_bytes(stage, piece); break;
    case STEP_ORDER: order(stage, piece); break;
    case STEP_COMPOSE: compose(stage, piece); break;
    default: map_clusters(stage, piece);
    }
}
