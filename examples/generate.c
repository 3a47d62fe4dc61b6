/* Generates from a bundle, with no Python in the process. See docs/edge.md.
 *
 *     cc -I BUNDLE generate.c -o generate -ldl
 *     ./generate [--profile] [--device LIBRARY] BUNDLE MOST_NEW_TOKENS TOKEN...
 */
#include <dirent.h>
#include <dlfcn.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

static void print_profile(const lmcast_model *model) {
    const lmcast_time *times;
    for (int32_t i = 0, count = checked(CALL(lmcast_profile)(model, &times)); i < count; i++)
        if (times[i].calls)
            fprintf(stderr, "%10.3f ms %8lld calls  %-8s %s\n", times[i].seconds * 1e3, (long long)times[i].calls, times[i].device, times[i].op);
}

int main(int count, char **arguments) {
    lmcast_options options = {0};
    for (; count > 2; count--, arguments++) {
        if (!strcmp(arguments[1], "--profile")) options.profile = 1;
        else if (!strcmp(arguments[1], "--device")) options.device = arguments[2], count--, arguments++;
        else break;
    }
    if (count < 4) fail("usage: generate [--profile] [--device LIBRARY] BUNDLE MOST_NEW_TOKENS TOKEN...");
    load_library(arguments[1]);
    lmcast_model *model;
    if (!options.profile && !options.device) checked(CALL(lmcast_open)(arguments[1], 0, &model));
    else if (CALL(lmcast_open_with)) checked(CALL(lmcast_open_with)(arguments[1], &options, &model));
    else fail("this bundle is too old for options; compile it again");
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
    if (options.profile) print_profile(model);
    CALL(lmcast_close)(model);
    return 0;
}
