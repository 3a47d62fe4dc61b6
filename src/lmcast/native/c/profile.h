/* Keeps the times that lmcast_profile gives, if the model was opened for that. */
#ifndef PROFILE_H
#define PROFILE_H

#include "model.h"

/* Allocate the profile's lines, and return a status. */
int32_t start_profile(lmcast_model *model);

/* Add to one of those lines. */
void add_time(const lmcast_model *model, int64_t line, int64_t calls, double seconds);

/* Add one call to the line of a program's launch. */
void add_launch_time(const lmcast_model *model, int64_t program, int64_t index, double seconds);

#endif
