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
#include <errno.h>
#include <getopt.h>
#include <libgen.h>
#include <stdarg.h>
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
    "      --state FILE        keep the computed --system message in this file, to start faster\n"
    "      --no-think          ask the model to answer without a thought\n"
    "  -n, --n-predict N       the most tokens in an answer (default: no limit)\n"
    "  -r, --stop TEXT         end an answer before this text; may be repeated\n"
    "      --temp X            the temperature; 0 takes the likeliest token (default: 0.8)\n"
    "      --top-k N, --top-p X, --min-p X    (defaults: 40, 0.95 and 0.05)\n"
    "      --repeat-penalty X  the penalty for the last 64 tokens (default: 1)\n"
    "  -s, --seed N            the same seed gives the same answers\n"
    "  -c, --ctx-size N        the context, such as 4096 or 4k (default: as much as fits)\n"
    "  -t, --threads N         (default: one on each performance core)\n";

typedef struct {
    lmcast_options options;
    lmcast_reply reply;
    const char *system, *state;
    int32_t skips_thought;
} Settings;

static const struct option long_options[] = {{"system", required_argument, NULL, 'y'},
                                             {"state", required_argument, NULL, 'f'},
                                             {"no-think", no_argument, NULL, 'o'},
                                             {"n-predict", required_argument, NULL, 'n'},
                                             {"stop", required_argument, NULL, 'r'},
                                             {"temp", required_argument, NULL, 'T'},
                                             {"top-k", required_argument, NULL, 'k'},
                                             {"top-p", required_argument, NULL, 'p'},
                                             {"min-p", required_argument, NULL, 'm'},
                                             {"repeat-penalty", required_argument, NULL, 'P'},
                                             {"seed", required_argument, NULL, 's'},
                                             {"ctx-size", required_argument, NULL, 'c'},
                                             {"threads", required_argument, NULL, 't'},
                                             {"help", no_argument, NULL, 'h'},
                                             {0}};

enum { FAILED = 1, MISUSED = 2 }; /* exit statuses */

static _Noreturn void quit(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("error: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(status);
}

static int32_t checked(int32_t status) {
    if (status < 0) quit(FAILED, "%s", lmcast_error(status));
    return status;
}

/* Return the value of the option that is being read. */
static double number(const char *option, double least, double most) {
    char *end;
    double value = strtod(optarg, &end);
    if (end != optarg && !*end && value >= least && value <= most) return value;
    quit(MISUSED, "%s takes a number from %g to %g, not \"%s\"", option, least, most, optarg);
}

/* The same for a whole number, in which a final k stands for 1024. */
static int64_t whole_number(const char *option, long long least, long long most) {
    char *end;
    long long value = strtoll(optarg, &end, 10), unit = strcmp(end, "k") && strcmp(end, "K") ? 1 : 1024;
    if (end != optarg && (!*end || unit > 1) && value >= least / unit && value <= most / unit) return value * unit;
    quit(MISUSED, "%s takes a whole number from %lld to %lld, not \"%s\"", option, least, most, optarg);
}

static Settings read_settings(int count, char **arguments) {
    const char **stops = calloc((size_t)count, sizeof *stops);
    if (!stops) checked(LMCAST_NO_MEMORY);
    Settings s = {.system = ""};
    s.reply =
        (lmcast_reply){.temperature = 0.8, .top_k = 40, .top_p = 0.95, .min_p = 0.05, .stops = stops, .forgets = 1};
    int64_t seed = -1;
    for (int option; (option = getopt_long(count, arguments, "n:r:s:c:t:h", long_options, NULL)) != -1;) {
        switch (option) {
        case 'y': s.system = optarg; break;
        case 'f': s.state = optarg; break;
        case 'o': s.skips_thought = 1; break;
        case 'n': s.reply.max_tokens = strcmp(optarg, "-1") ? (int32_t)whole_number("-n", 1, INT32_MAX) : 0; break;
        case 'r': stops[s.reply.stop_count++] = optarg; break;
        case 'T': s.reply.temperature = number("--temp", 0, 100); break;
        case 'k': s.reply.top_k = (int32_t)whole_number("--top-k", 0, INT32_MAX); break;
        case 'p': s.reply.top_p = number("--top-p", 0, 1); break;
        case 'm': s.reply.min_p = number("--min-p", 0, 1); break;
        case 'P': s.reply.repeat_penalty = number("--repeat-penalty", 0.01, 100); break;
        case 's': seed = whole_number("--seed", -1, UINT32_MAX); break;
        case 'c': s.options.context = (int32_t)whole_number("--ctx-size", 0, INT32_MAX); break;
        case 't': s.options.threads = (int32_t)whole_number("--threads", 0, 1024); break;
        case 'h': fputs(usage, stdout); exit(0);
        default: fputs(usage, stderr); exit(MISUSED);
        }
    }
    if (optind < count)
        quit(MISUSED, "\"%s\" is not an option; give your messages on standard input", arguments[optind]);
    if (s.state && !*s.system) quit(MISUSED, "--state keeps a system message, so give that with --system too");
    if (!s.reply.top_p) s.reply.top_k = 1; /* the library takes a top-p of 0 for none */
    s.reply.seed = seed < 0 ? (uint64_t)time(NULL) << 22 ^ (uint64_t)getpid() : (uint64_t)seed;
    return s;
}

/* Open the bundle that the linked library lies in. */
static lmcast_model *open_bundle(const lmcast_options *options) {
    Dl_info library;
    if (lmcast_abi() != LMCAST_ABI) quit(FAILED, "the bundle has another version of the ABI");
    char *path = dladdr(lmcast_error(0), &library) ? strdup(library.dli_fname) : NULL;
    lmcast_model *model = NULL;
    checked(path ? lmcast_open_with(dirname(path), options, &model) : LMCAST_UNREADABLE);
    free(path);
    return model;
}

/* Set the system message. A state file saves computing it, and is written anew if that has changed. */
static void start(lmcast_model *model, const Settings *s) {
    bool is_saved = s->state && !access(s->state, F_OK);
    int32_t status = is_saved ? lmcast_load_state(model, s->state) : 0;
    if (status) quit(FAILED, "%s; delete the file, or give --state another", lmcast_error(status));
    if (lmcast_describe(model)->turns) quit(FAILED, "%s holds a conversation; give --state another file", s->state);
    bool has_changed = checked(lmcast_start_chat(model, s->system, (int32_t)strlen(s->system), s->skips_thought));
    if (is_saved && has_changed)
        fprintf(stderr, "note: the system message has changed, so %s is written again\n", s->state);
    if (s->state && has_changed) checked(lmcast_save_state(model, s->state));
}

static int32_t print(void *context, const char *text, int32_t bytes, int32_t is_thought) {
    bool *was_thought = context;
    if (*was_thought && !is_thought) fputc('\n', stderr);
    *was_thought = is_thought;
    FILE *stream = is_thought ? stderr : stdout;
    return fwrite(text, 1, (size_t)bytes, stream) < (size_t)bytes || fflush(stream);
}

/* Print the answer to a message, and return a status. */
static int32_t answer(lmcast_model *model, lmcast_reply reply, const char *message, size_t bytes) {
    const lmcast_info *info = lmcast_describe(model);
    int32_t turns = info->turns;
    bool was_thought = false;
    reply.callback = print;
    reply.context = &was_thought;
    int32_t end = lmcast_chat(model, message, bytes < INT32_MAX ? (int32_t)bytes : INT32_MAX, &reply);
    if (was_thought) fputc('\n', stderr);
    if (end < 0) return end;
    putchar('\n');
    fflush(stdout);
    if (info->turns <= turns) fputs("note: the oldest turns were forgotten to make room\n", stderr);
    if (end == LMCAST_CUT_OFF && info->length == info->context)
        fprintf(stderr, "note: the answer was cut off at the context of %d tokens\n", info->context);
    return 0;
}

int main(int count, char **arguments) {
    Settings settings = read_settings(count, arguments);
    lmcast_model *model = open_bundle(&settings.options);
    start(model, &settings);

    char *line = NULL;
    int outcome = 0;
    for (size_t room = 0, number = 1; !ferror(stdout); number++, settings.reply.seed++) {
        if (isatty(STDIN_FILENO)) fputs("> ", stderr);
        ssize_t length = getline(&line, &room, stdin);
        if (length < 0) break;
        size_t mark = number == 1 && !strncmp(line, "\xEF\xBB\xBF", 3) ? 3 : 0; /* a byte order mark */
        const char *text = line + mark;
        size_t size = (size_t)length - mark;
        if (strspn(text, " \t\r\n") == size) continue;
        while (text[size - 1] == '\n' || text[size - 1] == '\r') size--;
        int32_t status = answer(model, settings.reply, text, size);
        if (status) {
            fprintf(stderr, "error: line %zu: %s\n", number, lmcast_error(status));
            outcome = FAILED;
        }
    }
    if (ferror(stdout)) quit(FAILED, "cannot write the answer");
    if (!feof(stdin)) quit(FAILED, "cannot read standard input: %s", strerror(errno));
    free(line);
    free((void *)settings.reply.stops);
    lmcast_close(model);
    return outcome;
}
