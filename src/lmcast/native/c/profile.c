#include "profile.h"

#include <stdlib.h>

#include "errors.h"

/* Where a line's two names start in native.bin. */
typedef struct {
    int64_t device, op;
} LineNames;

int32_t start_profile(lmcast_model *model) {
    const LineNames *names = ITEMS(model, standalone.line_names);
    int64_t count = COUNT(LineNames, standalone.line_names);
    if (!(model->times = calloc((size_t)count, sizeof(lmcast_time)))) return LMCAST_NO_MEMORY;
    for (int64_t i = 0; i < count; i++)
        model->times[i] =
            (lmcast_time){.device = (char *)model->data + names[i].device, .op = (char *)model->data + names[i].op};
    return 0;
}

void add_time(const lmcast_model *model, int64_t line, int64_t calls, double seconds) {
    model->times[line].calls += calls;
    model->times[line].seconds += seconds;
}

void add_launch_time(const lmcast_model *model, int64_t program, int64_t index, double seconds) {
    const int64_t *lines = ITEMS(model, standalone.launch_lines);
    add_time(model, lines[compiled.programs[program].first_launch + index], 1, seconds);
}

int32_t lmcast_profile(const lmcast_model *model, const lmcast_time **times) {
    if (!model || !times || !model->times) return bad_argument();
    *times = model->times;
    return (int32_t)COUNT(LineNames, standalone.line_names);
}
