#include "sharing.h"

#include "lmcast.h"
#include "system.h"

static void lock(SharedFile *shared) {
    while (atomic_flag_test_and_set(&shared->is_locked)) nap();
}

int32_t share_file(SharedFile *shared, const char *folder, const char *name, CheckedFile expected, void **content) {
    lock(shared);
    void *fresh = shared->users ? NULL : allocate_zeros((size_t)expected.size);
    int32_t status = shared->users || fresh ? read_file(folder, name, expected, fresh, NULL, NULL) : LMCAST_NO_MEMORY;
    if (status) {
        free_zeros(fresh, (size_t)expected.size);
    } else {
        if (!shared->users++) shared->content = fresh;
        *content = shared->content;
    }
    atomic_flag_clear(&shared->is_locked);
    return status;
}

void release_file(SharedFile *shared, CheckedFile expected, void *content) {
    if (!content) return;
    lock(shared);
    if (!--shared->users) free_zeros(content, (size_t)expected.size);
    atomic_flag_clear(&shared->is_locked);
}
