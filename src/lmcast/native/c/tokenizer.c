/* Walks a tokenizer's tables. They hold a list of steps, which `native/text/tables.py` explains. Each
 * step rewrites or splits a piece of text and hands the result to the next, and the last gives tokens.
 * The tables are trusted, since the checksum of their file is compiled into the library. */
#include "tokenizer.h"

#include <stdlib.h>
#include <string.h>

#include "lmcast.h"
#include "names.h"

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

static void run(Stage *stage, Piece piece);

static Piece part(Piece piece, size_t start, size_t end) { return (Piece){piece.at + start, end - start}; }

static void *zeroed_scratch(Stage *stage, size_t size) {
    stage->scratch.size = 0;
    void *bytes = extend(&stage->scratch, size);
    return bytes ? memset(bytes, 0, size) : NULL;
}

/* Return how many of some sorted values are at most `wanted`. */
static uint32_t count_up_to(const uint32_t *values, uint32_t count, uint32_t wanted) {
    uint32_t low = 0;
    while (low < count) {
        uint32_t middle = (low + count) / 2;
        if (values[middle] <= wanted) low = middle + 1;
        else count = middle;
    }
    return low;
}

static uint32_t class_of(const Stage *stage, uint32_t character) {
    uint32_t ranges = count_up_to(TABLE(stage, classes.firsts), stage->step->classes.firsts.count, character & CODE);
    return TABLE(stage, classes.values)[ranges - 1];
}

/* Return a node's child, or NONE. That has no children and no value. */
static uint32_t child(const Stage *stage, const Trie *trie, uint32_t node, uint32_t label) {
    if (node == NONE) return NONE;
    const uint32_t *children = stage->tables + trie->children.start + node,
                   *labels = stage->tables + trie->labels.start;
    uint32_t found = children[0] + count_up_to(labels + children[0], children[1] - children[0], label);
    return found > children[0] && labels[found - 1] == label ? found - 1 : NONE;
}

static uint32_t value(const Stage *stage, const Trie *trie, uint32_t node) {
    return node == NONE ? NONE : stage->tables[trie->values.start + node];
}

static uint32_t pair_value(const Stage *stage, uint32_t left, uint32_t right) {
    const Trie *pairs = &stage->step->pairs;
    return value(stage, pairs, child(stage, pairs, child(stage, pairs, 0, left), right));
}

static uint32_t word_node(const Stage *stage, Piece word) {
    uint32_t node = 0;
    for (size_t i = 0; i < word.count && node != NONE; i++)
        node = child(stage, &stage->step->words, node, word.at[i] & CODE);
    return node;
}

static uint32_t word_value(const Stage *stage, Piece word) {
    return value(stage, &stage->step->words, word_node(stage, word));
}

/* Return the length of the longest word that goes on from a node with a piece's start, or 0. */
static size_t longest_word(const Stage *stage, uint32_t node, Piece piece, uint32_t *found) {
    size_t longest = 0;
    for (size_t i = 0; i < piece.count && node != NONE; i++) {
        node = child(stage, &stage->step->words, node, piece.at[i] & CODE);
        uint32_t here = value(stage, &stage->step->words, node);
        if (here != NONE) *found = here, longest = i + 1;
    }
    return longest;
}

static Piece string(const Stage *stage, uint32_t index) {
    return part((Piece){TABLE(stage, strings), 0}, TABLE(stage, starts)[index], TABLE(stage, starts)[index + 1]);
}

static void put_string(Stage *stage, uint32_t index, uint32_t replaced) {
    Piece text = string(stage, index);
    for (size_t i = 0; i < text.count; i++)
        push(&stage->result, text.at[i] == SAME ? replaced : text.at[i] | (replaced & FLAGS));
}

static void put_piece(Stage *stage, Piece piece) { append(&stage->result, piece.at, piece.count * sizeof *piece.at); }

/* Patterns */

/* A search for one match after another. It notes each state that it has had at each position. Those
 * past the last match lead to no match, so none is followed twice, and the time is linear. */
typedef struct {
    Piece piece;
    uint8_t *seen;
    size_t states, start, end;
} Search;

static Search start_search(Stage *stage, Piece piece) {
    size_t states = stage->step->moves.count / stage->step->limit;
    return (Search){piece, zeroed_scratch(stage, (piece.count + 1) * states / 8 + 1), states, 0, 0};
}

/* Find the next match. If there is none, return false, and leave an empty one at the piece's end. */
static bool next_match(const Stage *stage, Search *search) {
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

/* The steps that split */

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

/* The steps that rewrite */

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

/* The steps that give tokens */

/* Add the token of each byte of a piece, if the vocabulary has them all, and return whether it has. */
static bool put_byte_tokens(const Stage *stage, Piece piece, Buffer *tokens) {
    size_t before = tokens->size;
    for (size_t i = 0; HAS(stage, HAS_BYTE_TOKENS) && i < piece.count; i++) {
        uint8_t bytes[4];
        for (size_t j = 0, size = write_character(piece.at[i] & CODE, bytes); j < size; j++) {
            if (TABLE(stage, strings)[bytes[j]] == NONE) return tokens->size = before, false;
            push(tokens, TABLE(stage, strings)[bytes[j]]);
        }
    }
    return HAS(stage, HAS_BYTE_TOKENS);
}

/* The tokens of a word while they merge, as a linked list, with a heap of the merges that may apply.
 * An entry of the heap is a merge's rank above its left token's place. */
typedef struct {
    uint32_t *tokens, *next, *previous;
    uint64_t *heap;
    size_t count, size;
} Merging;

static uint32_t rank_at(const Stage *stage, const Merging *m, uint32_t at) {
    bool is_pair = at != NONE && m->tokens[at] != NONE && m->next[at] < m->count;
    return is_pair ? pair_value(stage, m->tokens[at], m->tokens[m->next[at]]) : NONE;
}

static void offer_merge(const Stage *stage, Merging *m, uint32_t at) {
    uint64_t rank = rank_at(stage, m, at), entry = rank << 32 | at;
    if (rank == NONE) return;
    size_t place = m->size++;
    for (; place && m->heap[(place - 1) / 2] > entry; place = (place - 1) / 2)
        m->heap[place] = m->heap[(place - 1) / 2];
    m->heap[place] = entry;
}

static uint64_t take_merge(Merging *m) {
    uint64_t best = m->heap[0], last = m->heap[--m->size];
    size_t place = 0;
    for (size_t below; (below = 2 * place + 1) < m->size; place = below) {
        below += below + 1 < m->size && m->heap[below + 1] < m->heap[below];
        if (m->heap[below] >= last) break;
        m->heap[place] = m->heap[below];
    }
    m->heap[place] = last;
    return best;
}

static void merge_all(Stage *stage, uint32_t *tokens, size_t count) {
    /* A merge takes one entry and offers two, so the heap never has more than two for each token. */
    uint64_t *heap = zeroed_scratch(stage, count * 3 * sizeof *heap);
    if (!heap) return;
    Merging m = {tokens, (uint32_t *)(heap + 2 * count), (uint32_t *)(heap + 2 * count) + count, heap, count, 0};
    for (uint32_t at = 0; at < count; at++) m.next[at] = at + 1, m.previous[at] = at - 1;
    for (uint32_t at = 0; at < count; at++) offer_merge(stage, &m, at);
    while (m.size) {
        uint64_t best = take_merge(&m);
        uint32_t at = (uint32_t)best, merged = TABLE(stage, numbers)[best >> 32], rank = rank_at(stage, &m, at);
        if (rank == NONE || TABLE(stage, numbers)[rank] != merged) continue; /* a neighbour has changed */
        tokens[at] = merged, tokens[m.next[at]] = NONE;
        if ((m.next[at] = m.next[m.next[at]]) < count) m.previous[m.next[at]] = at;
        offer_merge(stage, &m, m.previous[at]);
        offer_merge(stage, &m, at);
    }
    for (uint32_t at = 0; at < count; at = m.next[at]) push(stage->tokens, tokens[at]);
}

static void bpe(Stage *stage, Piece word) {
    uint32_t whole = HAS(stage, TAKES_WHOLE_WORDS) ? word_value(stage, word) : NONE, unknown = stage->step->unknown;
    if (whole != NONE) return push(stage->tokens, whole);
    bool owes_unknown = false;
    for (size_t i = 0; i < word.count; i++) {
        uint32_t token = word_value(stage, part(word, i, i + 1));
        if (token == NONE && put_byte_tokens(stage, part(word, i, i + 1), &stage->result)) continue;
        if (owes_unknown && (token != NONE || !HAS(stage, JOINS_ALIKE))) push(&stage->result, unknown);
        if (token != NONE) push(&stage->result, token);
        owes_unknown = token == NONE && unknown != NONE;
    }
    if (owes_unknown) push(&stage->result, unknown);
    merge_all(stage, (uint32_t *)stage->result.bytes, stage->result.size / sizeof(uint32_t));
}

static void wordpiece(Stage *stage, Piece word) {
    size_t before = stage->tokens->size, length = word.count <= stage->step->limit;
    uint32_t continued = word_node(stage, string(stage, 0)), token;
    for (size_t at = 0; length && at < word.count; at += length)
        if ((length = longest_word(stage, at ? continued : 0, part(word, at, word.count), &token)))
            push(stage->tokens, token);
    if (!length) stage->tokens->size = before, push(stage->tokens, stage->step->unknown);
}

/* The likeliest tokens up to a position: their score, and the last of them. */
typedef struct {
    double score;
    uint32_t token, length, next_end;
} Path;

static void offer_path(Path *from, size_t length, uint32_t token, double score) {
    Path *to = from + length;
    if (!to->length || from->score + score > to->score) *to = (Path){from->score + score, token, (uint32_t)length, 0};
}

static void unigram(Stage *stage, Piece word) {
    const Step *step = stage->step;
    const double *scores = (const double *)TABLE(stage, numbers); /* the last is an unknown character's */
    Path *paths = zeroed_scratch(stage, (word.count + 1) * sizeof *paths);
    if (!paths) return;
    for (size_t start = 0; start < word.count; start++) {
        for (uint32_t node = 0, at = (uint32_t)start; at < word.count && node != NONE; at++) {
            uint32_t token = value(stage, &step->words, node = child(stage, &step->words, node, word.at[at] & CODE));
            if (token != NONE) offer_path(paths + start, at + 1 - start, token, scores[token]);
            else if (at == start) offer_path(paths + start, 1, step->unknown, scores[step->numbers.count / 2 - 1]);
        }
    }
    for (size_t end = word.count; end; end -= paths[end].length)
        paths[end - paths[end].length].next_end = (uint32_t)end;
    for (size_t start = 0, end; start < word.count; start = end) {
        uint32_t token = paths[end = paths[start].next_end].token;
        if (token == step->unknown) { /* a run of these counts as one */
            while (end < word.count && paths[paths[end].next_end].token == step->unknown) end = paths[end].next_end;
            token = word_value(stage, part(word, start, end));
        }
        if (token != NONE) push(stage->tokens, token);
        else if (!put_byte_tokens(stage, part(word, start, end), stage->tokens)) push(stage->tokens, step->unknown);
    }
}

static void run(Stage *stage, Piece piece) {
    if (!piece.count) return;
    stage->result.size = 0;
    switch ((StepKind)stage->step->kind) {
    case STEP_ADDED: return find_added(stage, piece);
    case STEP_SPLIT: return split(stage, piece);
    case STEP_BPE: return bpe(stage, piece);
    case STEP_WORDPIECE: return wordpiece(stage, piece);
    case STEP_UNIGRAM: return unigram(stage, piece);
    case STEP_MAP: map(stage, piece); break;
    case STEP_REPLACE: replace(stage, piece); break;
    case STEP_PREPEND: prepend(stage, piece); break;
    case STEP_BYTES: to_bytes(stage, piece); break;
    case STEP_ORDER: order(stage, piece); break;
    case STEP_COMPOSE: compose(stage, piece); break;
    default: map_clusters(stage, piece);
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
