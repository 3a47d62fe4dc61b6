/* All that the runtime asks of an operating system, for POSIX and for Windows. */
#ifndef SYSTEM_H
#define SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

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

/* Return whether an open file is an ordinary one, and not a device, a pipe or a folder. */
bool is_regular(FILE *file);

/* Create a file beside a path that only its owner can read, and point `draft` to its name. */
FILE *start_draft(const char *path, char **draft);

/* Close a draft, and move it to `path`. If that is NULL or it fails, remove it, and return false. */
bool finish_draft(FILE *file, char *draft, const char *path);

/* Write the local time as strftime does, and return its length. */
size_t format_now(char *text, size_t room, const char *format);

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
