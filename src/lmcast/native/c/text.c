#include "text.h"

#include <stdlib.h>
#include <string.h>

/* With no buffer larger than this, a count of 32-bit items always fits an int32_t. */
#define LARGEST_BUFFER ((size_t)INT32_MAX * 4)

void *extend(Buffer *buffer, size_t size) {
    if (!buffer->bytes || size > buffer->room - buffer->size) {
        size_t room = buffer->size + size + buffer->size / 2 + 64;
        char *bytes =
            buffer->failed || size > LARGEST_BUFFER || room > LARGEST_BUFFER ? NULL : realloc(buffer->bytes, room);
        if (!bytes) return buffer->failed = true, NULL;
        buffer->bytes = bytes, buffer->room = room;
    }
    buffer->size += size;
    return buffer->bytes + buffer->size - size;
}

void append(Buffer *buffer, const void *bytes, size_t size) {
    void *place = size ? extend(buffer, size) : NULL;
    if (place) memcpy(place, bytes, size);
}

size_t read_character(Text text, uint32_t *character) {
    const uint8_t *bytes = (const uint8_t *)text.bytes, first = *bytes;
    if (first < 0x80) return *character = first, 1;
    if (first < 0xC2 || first > 0xF4) return *character = NOT_UTF8, 1;
    size_t size = first < 0xE0 ? 2 : first < 0xF0 ? 3 : 4;
    /* The second byte's range rules out overlong forms, surrogates and all beyond U+10FFFF. */
    uint8_t least = first == 0xE0 ? 0xA0 : first == 0xF0 ? 0x90 : 0x80;
    uint8_t most = first == 0xED ? 0x9F : first == 0xF4 ? 0x8F : 0xBF;
    *character = first & (0x7Fu >> size);
    for (size_t i = 1; i < size; i++, least = 0x80, most = 0xBF) {
        if (i == text.size) return *character = CUT_SHORT, i;
        if (bytes[i] < least || bytes[i] > most) return *character = NOT_UTF8, i;
        *character = *character << 6 | (bytes[i] & 0x3Fu);
    }
    return size;
}

size_t write_character(uint32_t character, uint8_t *bytes) {
    size_t size = character < 0x80 ? 1 : character < 0x800 ? 2 : character < 0x10000 ? 3 : 4;
    for (size_t i = size - 1; i; i--, character >>= 6) bytes[i] = 0x80 | (character & 0x3F);
    bytes[0] = (uint8_t)(size == 1 ? character : 0xF00u >> size | character);
    return size;
}

bool is_utf8(Text text) {
    uint32_t character = 0;
    while (text.size && character < CUT_SHORT) text = text_from(text, read_character(text, &character));
    return character < CUT_SHORT;
}

bool is_space(uint32_t c) {
    return (c >= 9 && c <= 13) || (c >= 28 && c <= 32) || c == 0x85 || c == 0xA0 || c == 0x1680 ||
           (c >= 0x2000 && c <= 0x200A) || c == 0x2028 || c == 0x2029 || c == 0x202F || c == 0x205F || c == 0x3000;
}

size_t leading_space(Text text) {
    size_t end = 0;
    for (uint32_t character; end < text.size;) {
        size_t size = read_character(text_from(text, end), &character);
        if (!is_space(character)) break;
        end += size;
    }
    return end;
}

size_t trailing_space(Text text) {
    size_t start = text.size;
    for (size_t at = text.size; at--;) {
        if ((text.bytes[at] & 0xC0) == 0x80) continue;
        uint32_t character;
        read_character(text_from(text, at), &character);
        if (!is_space(character)) break;
        start = at;
    }
    return text.size - start;
}

size_t find_text(Text text, Text wanted, bool may_be_cut) {
    for (size_t at = 0, left = text.size; left; at++, left--)
        if ((may_be_cut || left >= wanted.size) &&
            !memcmp(text.bytes + at, wanted.bytes, left < wanted.size ? left : wanted.size))
            return at;
    return text.size;
}
