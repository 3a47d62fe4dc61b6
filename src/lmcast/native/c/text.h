/* Growing buffers, and UTF-8. */
#ifndef TEXT_H
#define TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Bytes on the heap. One that could not grow keeps `failed` set, so many additions need one check. */
typedef struct {
    char *bytes;
    size_t size, room;
    bool failed;
} Buffer;

/* Some UTF-8, with no terminator. */
typedef struct {
    const char *bytes;
    size_t size;
} Text;

/* Add so many bytes, which are not set, and return them. Return NULL without memory. */
void *extend(Buffer *buffer, size_t size);
void append(Buffer *buffer, const void *bytes, size_t size);

/* Add a 32-bit item: a character or a token. */
static inline void push(Buffer *buffer, uint32_t item) {
    uint32_t *place = extend(buffer, sizeof item);
    if (place) *place = item;
}

static inline Text text_of(const Buffer *buffer) { return (Text){buffer->bytes ? buffer->bytes : "", buffer->size}; }
static inline Text text_from(Text text, size_t start) { return (Text){text.bytes + start, text.size - start}; }

#define NOT_UTF8 UINT32_MAX
#define CUT_SHORT (UINT32_MAX - 1)

/* Read the first character of a text that is not empty, and return its bytes. If it is invalid, or if
 * the text ends within it, `character` says so, and the bytes are those that one U+FFFD stands for. */
size_t read_character(Text text, uint32_t *character);

/* Write a character's one to four bytes, and return how many they are. */
size_t write_character(uint32_t character, uint8_t *bytes);

bool is_utf8(Text text);

/* Return whether a character is white space, as Python knows it. */
bool is_space(uint32_t character);

/* Return how many bytes of that a text begins or ends with. */
size_t leading_space(Text text);
size_t trailing_space(Text text);

/* Return where a text first holds another, or its size if it does not. With `may_be_cut`, the start of
 * the other at the text's end counts too. */
size_t find_text(Text text, Text wanted, bool may_be_cut);

#endif
