/* Makes random calls with text, and with damaged tables and state files, for the sanitizers to watch.
 *
 *     text_fuzz BUNDLE ROUNDS SECONDS TOKENIZER_TABLES...
 *
 * It stops after so many rounds or seconds, and prints the rounds. It writes in the bundle's folder. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "files.h"
#include "lmcast.h"
#include "tokenizer.h"

static size_t below(size_t limit) { return limit ? (size_t)random() % limit : 0; }

static Buffer read_all(const char *path) {
    Buffer content = {0};
    FILE *file = fopen(path, "rb");
    char part[4096];
    for (size_t size; (size = fread(part, 1, sizeof part, file));) append(&content, part, size);
    fclose(file);
    return content;
}

static void write_all(const char *path, Buffer content) {
    FILE *file = fopen(path, "wb");
    if (content.size) fwrite(content.bytes, 1, content.size, file);
    fclose(file);
}

/* The text is exactly as large as its allocation, so that reading past it is caught. */
static Buffer random_text(size_t most_parts) {
    static const char *const words[] = {" ", "\n", "\r\n", "a", "the", "'s", "12", "<s>", "</s>", "<think>", "</think>", "<mask>",
                                        "<|im_end|>", "[CLS]", "\xCC\x81", "\xE2\x80\x8D", "\xE2\x96\x81", "\xEF\xB7\xBA"};
    Buffer text = {0};
    for (size_t parts = below(most_parts); parts--;) {
        uint8_t bytes[4];
        uint32_t character = (uint32_t)below((size_t)0x110000 >> below(14));
        const char *word = words[below(sizeof words / sizeof *words)];
        if (below(2)) append(&text, bytes, write_character(character, bytes));
        else for (size_t times = below(30) ? 1 : below(most_parts * 4); times--;) append(&text, word, strlen(word));
    }
    if (text.size && !below(8)) text.bytes[below(text.size)] = (char)random();
    text.bytes = realloc(text.bytes, text.size + !text.size);
    return text;
}

/* Change a file, and return whether it now differs. It may be given the checksum of a state file. */
static bool damage(const char *path, Buffer good, bool mends_checksum) {
    Buffer bad = {0};
    append(&bad, good.bytes, below(6) ? good.size : below(good.size));
    for (size_t count = below(4); bad.size && count--;) bad.bytes[below(below(2) && bad.size > 400 ? 400 : bad.size)] ^= (char)(1 << below(8));
    Checksum checksum = {0};
    if (mends_checksum && bad.size > 8) {
        add_to_checksum(&checksum, bad.bytes, bad.size - 8);
        memcpy(bad.bytes + bad.size - 8, &checksum.sum, 8);
    }
    bool differs = bad.size != good.size || memcmp(bad.bytes, good.bytes, bad.size);
    write_all(path, bad);
    free(bad.bytes);
    return differs;
}

static int32_t take(void *context, const char *text, int32_t bytes, int32_t is_thought) {
    assert(bytes > 0 && is_utf8((Text){text, (size_t)bytes}));
    return !below(20);
}

static int32_t load_damaged_state(lmcast_model *model) {
    if (lmcast_save_state(model, "state")) return 0;
    Buffer good = read_all("state");
    bool is_mended = below(2), differs = damage("bad", good, is_mended);
    int32_t status = lmcast_load_state(model, "bad");
    assert(differs ? status || is_mended : !status);
    free(good.bytes);
    return status;
}

static void open_damaged_tables(void) {
    Buffer good = read_all("native.bin");
    lmcast_model *other = NULL;
    bool differs = damage("native.bin", good, false);
    assert(lmcast_open(".", 1, &other) == (differs ? LMCAST_DAMAGED : 0));
    lmcast_close(other);
    write_all("native.bin", good);
    free(good.bytes);
}

static int32_t call(lmcast_model *model, Buffer text) {
    const char *stops[] = {"a", "\xC3\xA9t", "</s>"};
    lmcast_reply reply = {take, NULL, 1 + (int32_t)below(8), .temperature = (double)below(3), .repeat_penalty = (double)below(3),
                          .stops = stops, .stop_count = (int32_t)below(4), .seed = (uint64_t)random(), .forgets = (int32_t)below(2)};
    int32_t size = (int32_t)text.size;
    switch (below(10)) {
    case 0: return lmcast_start_chat(model, text.bytes, size, (int32_t)below(2));
    case 1: return lmcast_add_turn(model, text.bytes, size, text.bytes, (int32_t)below(text.size));
    case 2: return lmcast_keep_turns(model, (int32_t)below(4));
    case 3: return lmcast_rewind(model, (int32_t)below(200));
    case 4: return lmcast_feed_text(model, text.bytes, size, (int32_t)below(2));
    case 5: return open_damaged_tables(), 0;
    case 6: case 7: return load_damaged_state(model);
    default: return lmcast_chat(model, text.bytes, size, &reply);
    }
}

int main(int count, char **arguments) {
    Buffer tables[16];
    for (int i = 4; i < count; i++) tables[i - 4] = read_all(arguments[i]);
    lmcast_model *model;
    if (chdir(arguments[1]) || lmcast_open(".", 1, &model)) return 1;
    const lmcast_info *info = lmcast_describe(model);
    long rounds = 0;
    for (time_t end = time(NULL) + atol(arguments[3]); rounds < atol(arguments[2]) && time(NULL) < end; rounds++) {
        for (int i = 0; i < 20 * (count - 4); i++) {
            Buffer text = random_text(100);
            int32_t room = (int32_t)below(200), *tokens = malloc((size_t)room * sizeof *tokens);
            int32_t found = tokenize((uint32_t *)tables[i / 20].bytes, text.bytes, (int32_t)text.size, i % 2, tokens, room);
            assert(is_utf8((Text){text.bytes, text.size}) ? found >= 0 : found == LMCAST_BAD_TEXT);
            free(text.bytes), free(tokens);
        }
        Buffer text = random_text(12);
        lmcast_info before = *info;
        int32_t status = call(model, text);
        if (status == LMCAST_NOT_FINITE) lmcast_restart(model, 0); /* a mended state may hold anything */
        else assert(status >= 0 || (info->length == before.length && info->turns == before.turns));
        free(text.bytes);
    }
    lmcast_close(model);
    for (int i = 4; i < count; i++) free(tables[i - 4].bytes);
    printf("%ld\n", rounds);
}
