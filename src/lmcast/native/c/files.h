/* Reads a bundle's files. Their sizes and checksums are compiled in, so nothing is parsed. */
#ifndef FILES_H
#define FILES_H

#include <stddef.h>
#include <stdint.h>

/* The sum of some 64-bit words, each with its high half xored into its low one, times 1, 3, 5, ... */
typedef struct {
    uint64_t sum, words;
} Checksum;

/* Add some bytes, padded with zeros to whole words. */
void add_to_checksum(Checksum *checksum, const void *bytes, size_t size);

/* What a file must be like. */
typedef struct {
    int64_t size;
    uint64_t sum;
} CheckedFile;

/* Takes one part of a file, and returns a status. */
typedef int32_t Sink(void *context, int64_t offset, const void *bytes, int64_t size);

/* Return the path of a file in a folder, which the caller frees, or NULL without memory. */
char *path_in(const char *folder, const char *name);

/* Read a file into `target` and check it. With no target, any `sink` gets each part in turn. */
int32_t read_file(const char *folder, const char *name, CheckedFile expected, void *target, Sink *sink, void *context);

#endif
