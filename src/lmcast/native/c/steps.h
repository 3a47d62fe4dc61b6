/* The steps of a tokenizer as its tables hold them, and the lookups and searches that they share.
 * `native/text/tables.py` explains the tables. They are trusted, since the checksum of their file is
 * compiled into the library. */
#ifndef STEPS_H
#define STEPS_H

#include <string.h>

#include "names.h"
#include "text.h"

/* A character is its code point and two flags, which whatever it is rewritten to inherits. */
#define CODE 0x1FFFFFu
#define PLAIN (1u << 21) /* it is no part of a special token */
#define FIRST (1u << 22) /* it comes from the first character of the whole text */
#define FLAGS (PLAIN | FIRST)

#define SAME CODE /* in a replacement, the character that is replaced */
#define NONE UINT32_MAX

typedef struct {
    uint32_t start, count; /* in words of the tables */
} Array;

/* The first code point of each range of characters, and the range's value. */
typedef struct {
    Array firsts, values;
} Classes;

/* Node 0 is the root. A node's children run from its entry in `children` to the next node's. */
typedef struct {
    Array labels, children, values;
} Trie;

typedef struct {
    uint32_t kind, options, unknown, limit;
    Classes classes;
    Array moves;
    Trie words, pairs;
    Array starts, strings, numbers;
} Step;

typedef struct {
    const uint32_t *at;
    size_t count;
} Piece;

/* A step at work. It has buffers of its own, which it uses again for each piece. */
typedef struct {
    const Step *step;
    const uint32_t *tables;
    Buffer *tokens, result, scratch;
} Stage;

#define TABLE(stage, array) ((stage)->tables + (stage)->step->array.start)
#define HAS(stage, option) ((stage)->step->options >> OPTION_##option & 1)

static inline Piece part(Piece piece, size_t start, size_t end) { return (Piece){piece.at + start, end - start}; }

static inline void *zeroed_scratch(Stage *stage, size_t size) {
    stage->scratch.size = 0;
    void *bytes = extend(&stage->scratch, size);
    return bytes ? memset(bytes, 0, size) : NULL;
}

/* Return how many of some sorted values are at most `wanted`. */
static inline uint32_t count_up_to(const uint32_t *values, uint32_t count, uint32_t wanted) {
    uint32_t low = 0;
    while (low < count) {
        uint32_t middle = (low + count) / 2;
        if (values[middle] <= wanted) low = middle + 1;
        else count = middle;
    }
    return low;
}

static inline uint32_t class_of(const Stage *stage, uint32_t character) {
    uint32_t ranges = count_up_to(TABLE(stage, classes.firsts), stage->step->classes.firsts.count, character & CODE);
    return TABLE(stage, classes.values)[ranges - 1];
}

/* Return a node's child, or NONE. That has no children and no value. */
static inline uint32_t child(const Stage *stage, const Trie *trie, uint32_t node, uint32_t label) {
    if (node == NONE) return NONE;
    const uint32_t *children = stage->tables + trie->children.start + node,
                   *labels = stage->tables + trie->labels.start;
    uint32_t found = children[0] + count_up_to(labels + children[0], children[1] - children[0], label);
    return found > children[0] && labels[found - 1] == label ? found - 1 : NONE;
}

static inline uint32_t value(const Stage *stage, const Trie *trie, uint32_t node) {
    return node == NONE ? NONE : stage->tables[trie->values.start + node];
}

static inline uint32_t pair_value(const Stage *stage, uint32_t left, uint32_t right) {
    const Trie *pairs = &stage->step->pairs;
    return value(stage, pairs, child(stage, pairs, child(stage, pairs, 0, left), right));
}

static inline uint32_t word_node(const Stage *stage, Piece word) {
    uint32_t node = 0;
    for (size_t i = 0; i < word.count && node != NONE; i++)
        node = child(stage, &stage->step->words, node, word.at[i] & CODE);
    return node;
}

static inline uint32_t word_value(const Stage *stage, Piece word) {
    return value(stage, &stage->step->words, word_node(stage, word));
}

/* Return the length of the longest word that goes on from a node with a piece's start, or 0. */
static inline size_t longest_word(const Stage *stage, uint32_t node, Piece piece, uint32_t *found) {
    size_t longest = 0;
    for (size_t i = 0; i < piece.count && node != NONE; i++) {
        node = child(stage, &stage->step->words, node, piece.at[i] & CODE);
        uint32_t here = value(stage, &stage->step->words, node);
        if (here != NONE) *found = here, longest = i + 1;
    }
    return longest;
}

static inline Piece string(const Stage *stage, uint32_t index) {
    return part((Piece){TABLE(stage, strings), 0}, TABLE(stage, starts)[index], TABLE(stage, starts)[index + 1]);
}

/* Patterns */

/* A search for one match after another. It notes each state that it has had at each position. Those
 * past the last match lead to no match, so none is followed twice, and the time is linear. */
typedef struct {
    Piece piece;
    uint8_t *seen;
    size_t states, start, end;
} Search;

static inline Search start_search(Stage *stage, Piece piece) {
    size_t states = stage->step->moves.count / stage->step->limit;
    return (Search){piece, zeroed_scratch(stage, (piece.count + 1) * states / 8 + 1), states, 0, 0};
}

/* Find the next match. If there is none, return false, and leave an empty one at the piece's end. */
static inline bool next_match(const Stage *stage, Search *search) {
    size_t count = search->piece.count, width = stage->step->limit, starts = HAS(stage, AT_START) ? 1 : count;
    for (size_t start = search->end; search->seen && start < starts; start++) {
        size_t end = 0;
        for (size_t at = start, state = 1; state; at++) {
            size_t bit = at * search->states + state;
            if (search->seen[bit / 8] >> bit % 8 & 1) break;
            search->seen[bit / 8] |= (uint8_t)(1 << bit % 8);
            uint32_t move =
                TABLE(stage, moves)[state * width + (at < count ? class_of(stage, search->piece.at[at]) : width - 1)];
            if (move & 1) end = at;
            state = move >> 1;
        }
        if (end) return search->start = start, search->end = end, true;
    }
    search->start = search->end = count;
    return false;
}

/* Run a step that rewrites a piece, and leave the new characters in the stage's `result`. */
void normalise_piece(Stage *stage, Piece piece);

/* Each of these adds a word's tokens to the stage's `tokens`. */
void encode_bpe(Stage *stage, Piece word);
void encode_wordpiece(Stage *stage, Piece word);
void encode_unigram(Stage *stage, Piece word);

#endif
