/* The last step of a tokenizer, which cuts a word into tokens by BPE, WordPiece or Unigram. */
#include "steps.h"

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

void encode_bpe(Stage *stage, Piece word) {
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

void encode_wordpiece(Stage *stage, Piece word) {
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

void encode_unigram(Stage *stage, Piece word) {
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
