/* The ABI: walks a program's launches, and hands each phase to the pool. */
#include <stdlib.h>

#include "lmcast.h"
#include "pool.h"
#include "sample.h"

struct lmcast_session {
    uint8_t *buffers[LMCAST_BUFFERS];
    Pool *pool;
    double *seconds;
    Candidate candidates[];
};

int32_t lmcast_abi(void) { return LMCAST_ABI; }

lmcast_session *lmcast_open(void *const buffers[LMCAST_BUFFERS], int32_t threads) {
    if (threads < 1) return NULL;
    lmcast_session *session = calloc(1, sizeof *session + (size_t)model.vocabulary * sizeof(Candidate));
    if (!session) return NULL;
    for (int buffer = 0; buffer < LMCAST_BUFFERS; buffer++) session->buffers[buffer] = buffers[buffer];
    if ((session->pool = pool_open(threads, model.workspace))) return session;
    free(session);
    return NULL;
}

void lmcast_close(lmcast_session *session) {
    if (session) pool_close(session->pool);
    free(session);
}

void lmcast_time(lmcast_session *session, double *seconds) { session->seconds = seconds; }

static uint8_t *address(const lmcast_session *session, Place place) {
    return session->buffers[place.buffer] + place.offset;
}

int32_t lmcast_run(lmcast_session *session, int32_t program, int32_t rows, int32_t wanted) {
    return lmcast_run_part(session, program, rows, wanted, 0, INT32_MAX);
}

int32_t lmcast_run_part(lmcast_session *session, int32_t program, int32_t rows, int32_t wanted,
                        int32_t first, int32_t end) {
    if (program < 0 || program >= model.program_count) return -1;
    const Program *chosen = &model.programs[program];
    if (wanted < 0 || wanted > rows || rows > chosen->rows || wanted > chosen->wanted) return -1;
    const Place *place = chosen->places;
    double start = session->seconds ? seconds_now() : 0;
    for (int32_t index = 0; index < end && index < chosen->launch_count; index++) {
        const Launch *launch = &chosen->launches[index];
        uint8_t *tensors[MAX_TENSORS];
        for (int32_t i = 0; i < launch->tensor_count; i++) tensors[i] = address(session, *place++);
        if (index < first) continue;
        for (int32_t phase = 0; phase < launch->phase_count; phase++)
            pool_run(session->pool, &launch->phases[phase], tensors, launch->on_wanted_rows ? wanted : rows);
        if (session->seconds) {
            double now = seconds_now();
            session->seconds[launch - model.launches] += now - start;
            start = now;
        }
    }
    return 0;
}

int32_t lmcast_sample(lmcast_session *session, int32_t row, double temperature, int32_t top_k,
                      double top_p, double min_p, double uniform) {
    if (row < 0 || row >= model.logit_rows) return -1;
    const float *logits = (const float *)address(session, model.logits) + row * model.vocabulary;
    return sample(logits, (int32_t)model.vocabulary, session->candidates, temperature, top_k, top_p, min_p,
                  uniform);
}
