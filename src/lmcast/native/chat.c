/* Chats with a bundle, with no Python on the machine. `lmcast compile --executable` builds this into the
 * bundle's folder. To build it yourself:
 *
 *     cc -I BUNDLE chat.c -o BUNDLE/chat -L BUNDLE -llmcast -ldl -Wl,-rpath,'$ORIGIN'
 *
 * Each line of standard input is a user's turn. Answers go to standard output, and thoughts to
 * standard error. See docs/edge.md.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <getopt.h>
#include <libgen.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "lmcast.h"

static const char usage[] =
    "usage: chat [OPTION]...\n"
    "Each line of standard input is a user's turn.\n\n"
    "      --system TEXT       the system message\n"
    "      --state FILE        keep the computed system message in this file, to start faster\n"
    "      --no-think          ask the model to answer without a thought\n"
    "  -n, --n-predict N       the most tokens in an answer (default: no limit)\n"
    "  -r, --stop TEXT         end an answer before this text; may be repeated\n"
    "      --temp X            the temperature; 0 takes the likeliest token (default: 0.8)\n"
    "      --top-k N, --top-p X, --min-p X    (defaults: 40, 0.95 and 0.05)\n"
    "      --repeat-penalty X  the penalty for the last 64 tokens (default: 1)\n"
    "  -s, --seed N            the same seed gives the same answers\n"
    "  -c, --ctx-size N        the context (default: as much as fits)\n"
    "  -t, --threads N         (default: one on each performance core)\n";

typedef struct {
    lmcast_options options;
    lmcast_reply reply;
    const char *system, *state;
    int32_t skips_thought;
} Settings;

static int32_t checked(int32_t status) {
    if (status < 0) fprintf(stderr, "error: %s\n", lmcast_error(status)), exit(1);
    return status;
}

static double number(const char *option, double least, double most, bool is_whole) {
    char *end;
    double value = strtod(optarg, &end);
    if (end != optarg && !*end && value >= least && value <= most && (!is_whole || value == (double)(int64_t)value)) return value;
    fprintf(stderr, "error: %s takes a %s from %.0f to %.0f, not \"%s\"\n", option, is_whole ? "whole number" : "number", least, most, optarg);
    exit(2);
}

static Settings read_settings(int count, char **arguments) {
    static const struct option names[] = {
        {"system", 1, 0, 'y'}, {"state", 1, 0, 'f'},    {"no-think", 0, 0, 'o'}, {"n-predict", 1, 0, 'n'}, {"stop", 1, 0, 'r'},
        {"temp", 1, 0, 'T'},   {"top-k", 1, 0, 'k'},    {"top-p", 1, 0, 'p'},    {"min-p", 1, 0, 'm'},     {"seed", 1, 0, 's'},
        {"help", 0, 0, 'h'},   {"ctx-size", 1, 0, 'c'}, {"threads", 1, 0, 't'},  {"repeat-penalty", 1, 0, 'P'}, {0}};
    const char **stops = calloc((size_t)count, sizeof *stops);
    if (!stops) checked(LMCAST_NO_MEMORY);
    Settings s = {.system = "", .reply = {.temperature = 0.8, .top_k = 40, .top_p = 0.95, .min_p = 0.05, .stops = stops, .forgets = 1}};
    s.reply.seed = (uint64_t)time(NULL) << 22 ^ (uint64_t)getpid();
    for (int option; (option = getopt_long(count, arguments, "n:r:s:c:t:h", names, NULL)) != -1;) {
        switch (option) {
        case 'y': s.system = optarg; break;
        case 'f': s.state = optarg; break;
        case 'o': s.skips_thought = 1; break;
        case 'n': s.reply.max_tokens = strcmp(optarg, "-1") ? (int32_t)number("-n", 1, INT32_MAX, true) : 0; break;
        case 'r': stops[s.reply.stop_count++] = optarg; break;
        case 'T': s.reply.temperature = number("--temp", 0, 100, false); break;
        case 'k': s.reply.top_k = (int32_t)number("--top-k", 0, INT32_MAX, true); break;
        case 'p': s.reply.top_p = number("--top-p", 0, 1, false); break;
        case 'm': s.reply.min_p = number("--min-p", 0, 1, false); break;
        case 'P': s.reply.repeat_penalty = number("--repeat-penalty", 0, 100, false); break;
        case 's': s.reply.seed = (uint64_t)number("--seed", 0, UINT32_MAX, true); break;
        case 'c': s.options.context = (int32_t)number("--ctx-size", 0, INT32_MAX, true); break;
        case 't': s.options.threads = (int32_t)number("--threads", 0, 1024, true); break;
        case 'h': fputs(usage, stdout), exit(0);
        default: fputs(usage, stderr), exit(2);
        }
    }
    if (optind < count) fputs(usage, stderr), exit(2);
    if (!s.reply.top_p) s.reply.top_k = 1; /* the library takes a top-p of 0 for none */
    return s;
}

/* Open the bundle that the linked library lies in. */
static lmcast_model *open_bundle(const lmcast_options *options) {
    Dl_info library;
    if (lmcast_abi() != LMCAST_ABI) fputs("error: the bundle has another version of the ABI\n", stderr), exit(1);
    char *path = dladdr(lmcast_error(0), &library) ? strdup(library.dli_fname) : NULL;
    lmcast_model *model = NULL;
    checked(path ? lmcast_open_with(dirname(path), options, &model) : LMCAST_UNREADABLE);
    free(path);
    return model;
}

/* Set the system message. A state file saves computing it, and is written anew if it is out of date. */
static void start(lmcast_model *model, const Settings *s) {
    bool is_loaded = s->state && !lmcast_load_state(model, s->state);
    int32_t changed = checked(lmcast_start_chat(model, s->system, (int32_t)strlen(s->system), s->skips_thought));
    if (s->state && (changed || !is_loaded)) checked(lmcast_save_state(model, s->state));
}

static int32_t print(void *was_thought, const char *text, int32_t bytes, int32_t is_thought) {
    if (*(bool *)was_thought && !is_thought) fputc('\n', stderr);
    *(bool *)was_thought = is_thought;
    FILE *stream = is_thought ? stderr : stdout;
    return fwrite(text, 1, (size_t)bytes, stream) < (size_t)bytes || fflush(stream);
}

int main(int count, char **arguments) {
    Settings settings = read_settings(count, arguments);
    lmcast_model *model = open_bundle(&settings.options);
    start(model, &settings);
    bool has_failed = false, was_thought = false;
    settings.reply.callback = print, settings.reply.context = &was_thought;

    char *line = NULL;
    for (size_t room = 0, number = 1; !ferror(stdout); number++, settings.reply.seed++) {
        if (isatty(STDIN_FILENO)) fputs("> ", stderr);
        ssize_t size = getline(&line, &room, stdin);
        if (size < 0) break;
        const char *text = number == 1 && !strncmp(line, "\xEF\xBB\xBF", 3) ? (size -= 3, line + 3) : line; /* a byte order mark */
        if (strspn(text, " \t\r\n") == (size_t)size) continue;
        while (text[size - 1] == '\n' || text[size - 1] == '\r') size--;
        int32_t turns = lmcast_describe(model)->turns;
        int32_t status = size > INT32_MAX ? LMCAST_FULL : lmcast_chat(model, text, (int32_t)size, &settings.reply);
        if (was_thought) fputc('\n', stderr), was_thought = false;
        if (status < 0) fprintf(stderr, "error: line %zu: %s\n", number, lmcast_error(status)), has_failed = true;
        else putchar('\n'), fflush(stdout);
        if (status >= 0 && lmcast_describe(model)->turns <= turns) fputs("note: the oldest turns were forgotten to make room\n", stderr);
    }
    free(line), free((void *)settings.reply.stops);
    lmcast_close(model);
    if (ferror(stdout)) fputs("error: cannot write the answer\n", stderr);
    return has_failed || ferror(stdout);
}
