/* The ABI of a bundle's library. Within one version, nothing here changes or goes away. */
#ifndef LMCAST_H
#define LMCAST_H

#include <stdint.h>

#define LMCAST_ABI 1

enum { LMCAST_WEIGHTS, LMCAST_INPUTS, LMCAST_OUTPUTS, LMCAST_SCRATCH, LMCAST_STATE, LMCAST_BUFFERS };

typedef struct lmcast_session lmcast_session;

int32_t lmcast_abi(void);

/* The caller owns the buffers. Each has the manifest's size and is aligned to 64 bytes.
 * Returns NULL if memory or threads run out. One thread at a time may use a session. */
lmcast_session *lmcast_open(void *const buffers[LMCAST_BUFFERS], int32_t threads);

void lmcast_close(lmcast_session *session);

/* One step over the first `rows` rows of the inputs, of which `wanted` get logits.
 * Returns 0, or -1 if there is no such program or the rows do not fit it. */
int32_t lmcast_run(lmcast_session *session, int32_t program, int32_t rows, int32_t wanted);

/* The same, but only the program's launches from `first` up to `end`.
 * Scratch keeps what later ones read. */
int32_t lmcast_run_part(lmcast_session *session, int32_t program, int32_t rows, int32_t wanted,
                        int32_t first, int32_t end);

/* From now on add each launch's seconds to its entry in `seconds`. NULL stops that. */
void lmcast_time(lmcast_session *session, double *seconds);

/* Draw a token from one row of the logits. Temperature applies first, then top-k, top-p and min-p;
 * 0, 1 and 0 turn those three off, and a temperature of 0 takes the largest logit. `uniform` is a
 * random number in [0, 1). Returns -1 if there is no such row or its largest logit is not finite. */
int32_t lmcast_sample(lmcast_session *session, int32_t row, double temperature, int32_t top_k,
                      double top_p, double min_p, double uniform);

#endif
