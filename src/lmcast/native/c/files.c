#include "files.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lmcast.h"

/* The bytes read at a time: few enough that they are still in cache when they are summed. */
#define READ_SIZE ((size_t)1 << 18)

static uint64_t term(uint64_t word, uint64_t index) { return (word ^ word >> 32) * (2 * index + 1); }

void add_to_checksum(Checksum *checksum, const void *bytes, size_t size) {
    uint64_t sum = checksum->sum, index = checksum->words, word;
    for (size_t at = 0; at + 8 <= size; at += 8) {
        memcpy(&word, (const char *)bytes + at, 8);
        sum += term(word, index++);
    }
    if (size % 8) {
        word = 0;
        memcpy(&word, (const char *)bytes + size / 8 * 8, size % 8);
        sum += term(word, index++);
    }
    *checksum = (Checksum){sum, index};
}

char *path_in(const char *folder, const char *name) {
    char *path = malloc(strlen(folder) + strlen(name) + 2);
    if (path) sprintf(path, "%s/%s", folder, name);
    return path;
}

int32_t read_file(const char *folder, const char *name, CheckedFile expected, void *target, Sink *sink, void *context) {
    char *path = path_in(folder, name), *part = target ? NULL : malloc(READ_SIZE);
    int32_t status = path && (target || part) ? 0 : LMCAST_NO_MEMORY;
    FILE *file = status ? NULL : fopen(path, "rb");
    if (!status && !file) status = LMCAST_UNREADABLE;
    Checksum checksum = {0};
    size_t done = 0, size = (size_t)expected.size;
    for (size_t got = 1; !status && done < size && got; done += got) {
        void *bytes = target ? (char *)target + done : part;
        got = fread(bytes, 1, size - done < READ_SIZE ? size - done : READ_SIZE, file);
        add_to_checksum(&checksum, bytes, got);
        if (sink && got) status = sink(context, (int64_t)done, bytes, (int64_t)got);
    }
    if (!status && (done != size || checksum.sum != expected.sum || fgetc(file) != EOF))
        status = ferror(file) ? LMCAST_UNREADABLE : LMCAST_DAMAGED;
    if (file) fclose(file);
    free(path), free(part);
    return status;
}
