/* Lets all of a library's open models read one copy of a file. */
#ifndef SHARING_H
#define SHARING_H

#include <stdatomic.h>

#include "files.h"

typedef struct {
    atomic_flag is_locked;
    _Atomic int64_t users;
    void *content;
} SharedFile;

/* Point to the file's content, and return a status. The file is checked even if it is loaded already. */
int32_t share_file(SharedFile *shared, const char *folder, const char *name, CheckedFile expected, void **content);

/* Let go of what `share_file` gave, which may be NULL. The last user frees it. */
void release_file(SharedFile *shared, CheckedFile expected, void *content);

#endif
