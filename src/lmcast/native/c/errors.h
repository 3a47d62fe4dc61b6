/* Keeps the cause of each thread's latest failure, for lmcast_error. */
#ifndef ERRORS_H
#define ERRORS_H

#include <stdint.h>

/* Note a cause, which is formatted as by printf, and return the status. */
int32_t fail(int32_t status, const char *format, ...);

/* Return LMCAST_BAD_ARGUMENT for a mistake in the calling program, with no earlier cause attached. */
int32_t bad_argument(void);

#endif
