/* Generates from a bundle, with no Python in the process. See docs/edge.md.
 *
 *     cc -I BUNDLE generate.c -o generate -ldl
 *     ./generate BUNDLE MOST_NEW_TOKENS TOKEN...
 */
#include <dirent.h>
#include <dlfcn.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

#include "lmcast.h"

/* A program may link to the library instead, but then it runs only that bundle. */
static void *library;
#define CALL(function) ((__typeof__(function) *)dlsym(library, #function))

static _Noreturn void fail(const char *message) {
    fprintf(stderr, "error: %s\n", message);
    exit(1);
}

static int32_t checked(int32_t status) {
    if (status < 0) fail(CALL(lmcast_error)(status));
    return status;
}

static int32_t number(const char *text) {
    char *end;
    long value = strtol(text, &end, 10);
    if (end == text || *end || value < 0 || value > INT32_MAX) fail("counts and tokens are whole numbers");
    return (int32_t)value;
}

/* A bundle has a library for each kind of machine, and only this machine's loads. */
static void load_library(const char *bundle) {
    const char *reason = "that folder has no library";
    DIR *folder = opendir(bundle);
    for (struct dirent *file; folder && !library && (file = readdir(folder));) {
        char path[8192];
        snprintf(path, sizeof path, "%s/%s", bundle, file->d_name);
        if (!fnmatch("*-*-*.*", file->d_name, 0) && !(library = dlopen(path, RTLD_NOW))) reason = dlerror();
    }
    if (!library) fail(reason);
    closedir(folder);
    if (CALL(lmcast_abi)() != LMCAST_ABI) fail("the bundle has another version of the ABI");
}

int main(int count, char **arguments) {
    if (count < 4) fail("usage: generate BUNDLE MOST_NEW_TOKENS TOKEN...");
    load_library(arguments[1]);
    lmcast_model *model;
    checked(CALL(lmcast_open)(arguments[1], 0, &model));
    const lmcast_info *info = CALL(lmcast_describe)(model);
    fprintf(stderr, "target: %s\n", info->target);
    for (int i = 3; i < count; i++) checked(CALL(lmcast_feed_tokens)(model, &(int32_t){number(arguments[i])}, 1));

    for (int32_t left = number(arguments[2]); left > 0 && info->length < info->context; left--) {
        checked(CALL(lmcast_step)(model));
        int32_t token = checked(CALL(lmcast_sample)(model, 0, 0, 1, 0, 0));
        if (CALL(lmcast_is_end)(model, token)) break;
        const char *bytes;
        int32_t length = checked(CALL(lmcast_token_bytes)(model, token, &bytes));
        fwrite(bytes, 1, (size_t)length, stdout);
        fflush(stdout);
        checked(CALL(lmcast_feed_tokens)(model, &token, 1));
    }
    putchar('\n');
    CALL(lmcast_close)(model);
    return 0;
}
