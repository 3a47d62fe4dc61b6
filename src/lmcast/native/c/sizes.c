/* Chooses the context of the one sequence of lmcast.h, as `bundle/fitting.py` does for Python's many. */
#include <stdlib.h>

#include "errors.h"
#include "model.h"
#include "system.h"

#define ALIGNMENT 64
#define STEP 32            /* a context that is cut to fit is whole blocks of the KV cache */
#define LEAST_CONTEXT 1024 /* and is not cut below this */

/* Lay out the state for a context, and return the bytes of all the buffers. */
static int64_t lay_out(lmcast_model *model, int64_t context) {
    const StateTensor *tensors = (const StateTensor *)(model->data + standalone.state_tensors.start);
    int64_t end = 0, total = 0;
    for (int64_t i = 0; i < standalone.state_tensors.size / (int64_t)sizeof *tensors; i++) {
        int64_t positions = context > tensors[i].least_positions ? context : tensors[i].least_positions;
        int64_t blocks = (positions + tensors[i].block_size - 1) / tensors[i].block_size;
        if (blocks > tensors[i].most_blocks) blocks = tensors[i].most_blocks;
        model->state_offsets[i] = end;
        end += (blocks * tensors[i].block_bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    }
    for (int i = 0; i < LMCAST_BUFFERS; i++) total += model->sizes[i] = i == LMCAST_STATE ? end : standalone.sizes[i];
    return total;
}

int32_t choose_sizes(lmcast_model *model, const lmcast_options *options, bool has_weights) {
    const Standalone *s = &standalone;
    if (options->context > s->longest_context)
        return fail(LMCAST_BAD_ARGUMENT, "this bundle's context is at most %d tokens", (int)s->longest_context);
    model->state_offsets = calloc((size_t)s->state_tensors.size / sizeof(StateTensor) + 1, sizeof(int64_t));
    if (!model->state_offsets) return LMCAST_NO_MEMORY;

    int64_t context = options->context ? options->context : s->default_context;
    int64_t memory = options->memory ? options->memory : options->context ? 0 : s->memory;
    if (!options->context && (options->memory || !s->is_context_given)) {
        /* A tenth of what is free is left to others. */
        int64_t budget = memory ? memory : free_memory() / 10 * 9 + has_weights * s->sizes[LMCAST_WEIGHTS];
        int64_t fitting = LEAST_CONTEXT / STEP, too_many = (context + STEP - 1) / STEP;
        if (context > LEAST_CONTEXT && lay_out(model, context) > budget) {
            while (too_many - fitting > 1) {
                int64_t middle = (fitting + too_many) / 2;
                *(lay_out(model, middle * STEP) <= budget ? &fitting : &too_many) = middle;
            }
            context = fitting * STEP;
        }
    }
    model->info.context = (int32_t)context;
    return lay_out(model, context) > memory && memory ? LMCAST_NO_MEMORY : 0;
}
