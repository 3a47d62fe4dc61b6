/* All that the runtime asks of an operating system, for POSIX and for Windows. */
#ifndef SYSTEM_H
#define SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Allocate zeros, aligned to 128 bytes or more. A large block takes up memory only where it is touched. */
void *allocate_zeros(size_t size);
void free_zeros(void *memory, size_t size);

/* Return the bytes of memory that this process could still take. */
int64_t free_memory(void);

/* These implement lmcast_session_guard and lmcast_session_has_faulted; see session.h. */
void guard_mapping(void *start, size_t size);
bool mapping_has_faulted(void);

/* Load a shared library, or return NULL and leave the reason to `library_error`. */
void *open_library(const char *path);
const char *library_error(void);
void *library_symbol(void *library, const char *name);
void close_library(void *library);

double seconds_now(void);
int64_t process_id(void);
void yield_core(void); /* let another thread have this core, if one is waiting */
void nap(void);        /* sleep for a moment */

/* A thread that can sleep until another wakes it. A wake-up that comes early is kept. */
typedef struct Thread Thread;
bool thread_start(Thread **thread, void (*body)(void *), void *argument);
void thread_sleep(Thread *self);
void thread_wake(Thread *thread);
void thread_join(Thread *thread);

#endif
