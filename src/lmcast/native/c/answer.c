#include "answer.h"

#include <stdlib.h>
#include <string.h>

/* The places in an answer. With channels, as in Harmony, it is a series of messages. */
enum { BEFORE_SPEAKER, BEFORE_THOUGHT, THOUGHT_START, IN_THOUGHT, AFTER_THOUGHT, BEFORE_HEADER, IN_TEXT };

/* What `match` gives in place of a length. */
enum { NO_MATCH = -1, UNDECIDED = -2 };

static const Marks *const marks = &standalone.marks;

Answer start_answer(const lmcast_model *model, const lmcast_reply *reply, const ChatFrames *frames) {
    int32_t place = !marks->end.size ? IN_TEXT : frames->phase == PHASE_THOUGHT ? THOUGHT_START : BEFORE_SPEAKER;
    return (Answer){.model = model, .reply = reply, .place = place, .drops_space = frames->drops_space};
}

void free_answer(Answer *answer) {
    free(answer->bytes.bytes), free(answer->unread.bytes), free(answer->thought.bytes), free(answer->text.bytes);
}

static bool is_blank(char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; }

static size_t blanks_end(Text text, size_t at) {
    while (at < text.size && is_blank(text.bytes[at])) at++;
    return at;
}

static size_t drop_start(Buffer *buffer, size_t size) {
    buffer->size -= size;
    if (size) memmove(buffer->bytes, buffer->bytes + size, buffer->size);
    return size;
}

/* Return the length of a mark at a text's start. A space in the mark stands for any blanks, or none. */
static int64_t match(Text text, Text mark) {
    size_t at = 0;
    for (size_t i = 0; i < mark.size; i++) {
        if (mark.bytes[i] == ' ') at = blanks_end(text, at);
        else if (at == text.size) return UNDECIDED;
        else if (text.bytes[at++] != mark.bytes[i]) return NO_MATCH;
    }
    return (int64_t)at;
}

/* Take one of some marks if it comes next, and return what `match` does. */
static int64_t skip(Answer *answer, Range alternatives, bool is_last) {
    Text text = text_of(&answer->unread);
    int64_t result = NO_MATCH;
    for (const Range *mark = ITEMS(answer->model, alternatives), *end = mark + COUNT(Range, alternatives); mark < end;
         mark++) {
        int64_t length = match(text, stored_text(answer->model, *mark));
        if (length >= 0) return (int64_t)drop_start(&answer->unread, (size_t)length);
        /* An answer that is cut off after a whole tag of a mark has no text there. */
        if (length == UNDECIDED && (!is_last || memchr(text.bytes, '>', text.size))) result = UNDECIDED;
    }
    return result;
}

static void send(Answer *answer, Text text, bool is_thought) {
    const lmcast_reply *reply = answer->reply;
    if (text.size && reply->callback && answer->end != LMCAST_CANCELLED &&
        reply->callback(reply->context, text.bytes, (int32_t)text.size, is_thought))
        answer->end = LMCAST_CANCELLED;
}

/* Pass on the text up to the first stop string, or up to what might become one. */
static void send_text(Answer *answer, bool is_last) {
    Text unsent = text_from(text_of(&answer->text), answer->sent);
    size_t stop = unsent.size, held = unsent.size;
    for (int32_t i = 0; i < answer->reply->stop_count; i++) {
        Text wanted = {answer->reply->stops[i], strlen(answer->reply->stops[i])};
        size_t whole = find_text(unsent, wanted, false), begun = find_text(unsent, wanted, !is_last);
        stop = whole < stop ? whole : stop, held = begun < held ? begun : held;
    }
    if (stop < unsent.size) {
        held = stop;
        answer->text.size = answer->sent + stop;
        answer->end = LMCAST_STOPPED;
    }
    send(answer, (Text){unsent.bytes, held}, false);
    answer->sent += held;
}

/* Move what comes before the end of a thought or a message to its buffer. Return whether that end came. */
static bool read_to_end(Answer *answer, bool is_thought, bool is_last) {
    Text text = text_of(&answer->unread), end = stored_text(answer->model, marks->end);
    bool may_end = is_thought || marks->speakers.size;
    size_t at = may_end ? find_text(text, end, is_thought || !is_last) : text.size;
    bool has_ended = may_end && at + end.size <= text.size;
    for (text.size = at; is_thought && text.size && is_blank(text.bytes[text.size - 1]);) text.size--;
    append(is_thought ? &answer->thought : &answer->text, text.bytes, text.size);
    if (is_thought) send(answer, text, true);
    drop_start(&answer->unread, has_ended ? at + end.size : text.size);
    return has_ended;
}

/* Read on from the answer's place, and return the next place, or -1 if that takes more text. */
static int32_t advance(Answer *answer, bool is_last) {
    Text text = text_of(&answer->unread);
    size_t blanks = blanks_end(text, 0), line = blanks;
    bool is_open = blanks == text.size && !is_last;
    int64_t found;
    switch (answer->place) {
    case BEFORE_SPEAKER: return skip(answer, marks->speakers, is_last) == UNDECIDED ? -1 : BEFORE_THOUGHT;
    case BEFORE_THOUGHT:
        found = skip(answer, marks->openings, is_last);
        return found == UNDECIDED ? -1 : found == NO_MATCH ? BEFORE_HEADER : THOUGHT_START;
    case THOUGHT_START:
        if (is_open) return -1;
        drop_start(&answer->unread, blanks);
        return IN_THOUGHT;
    case IN_THOUGHT: return read_to_end(answer, true, is_last) ? AFTER_THOUGHT : -1;
    case AFTER_THOUGHT: /* the text's first line keeps its indentation */
        while (line && text.bytes[line - 1] != '\n') line--;
        if (is_open) return -1;
        drop_start(&answer->unread, line ? line : blanks);
        return marks->speakers.size ? BEFORE_SPEAKER : IN_TEXT;
    case BEFORE_HEADER: return skip(answer, marks->text_headers, is_last) == UNDECIDED ? -1 : IN_TEXT;
    default: return read_to_end(answer, false, is_last) ? BEFORE_SPEAKER : -1;
    }
}

/* Return a token's text. A special token has none, but ends the answer if it is a stop string. */
static Text token_text(Answer *answer, int32_t token) {
    Text text = {"", 0};
    if (token >= 0) text.size = (size_t)lmcast_token_bytes(answer->model, token, &text.bytes);
    if (token >= 0 && is_among(answer->model, standalone.silent_tokens, token)) {
        for (int32_t i = 0; i < answer->reply->stop_count; i++)
            if (strlen(answer->reply->stops[i]) == text.size && !memcmp(answer->reply->stops[i], text.bytes, text.size))
                answer->end = LMCAST_STOPPED;
        text.size = 0;
    }
    bool drops_space = answer->drops_space && text.size && *text.bytes == ' ';
    answer->drops_space &= !text.size;
    return text_from(text, drops_space);
}

int32_t read_token(Answer *answer, int32_t token, bool is_last) {
    Text text = token_text(answer, token);
    is_last |= answer->end == LMCAST_STOPPED;
    append(&answer->bytes, text.bytes, text.size);
    for (text = text_of(&answer->bytes); text.size;) {
        uint32_t character;
        size_t size = read_character(text, &character);
        if (character == CUT_SHORT && !is_last) break;
        if (character < CUT_SHORT) append(&answer->unread, text.bytes, size);
        else append(&answer->unread, "\xEF\xBF\xBD", 3); /* U+FFFD */
        text = text_from(text, size);
    }
    drop_start(&answer->bytes, answer->bytes.size - text.size);
    for (int32_t next; (next = advance(answer, is_last)) >= 0;) answer->place = next;
    send_text(answer, is_last);
    if (answer->end) answer->text.size = answer->sent;
    return answer->bytes.failed || answer->unread.failed || answer->thought.failed || answer->text.failed
               ? LMCAST_NO_MEMORY
               : 0;
}
