/* Renders a conversation, or a text to embed, in the frames that `native/text/frames.py` derives. */
#ifndef FRAMES_H
#define FRAMES_H

#include "model.h"

/* A frame is a range of these. One is a fixed text, a format for the date, or a slot for a message. */
typedef struct {
    int64_t slot, start_trim, end_trim;
    Range text; /* with a terminator after it */
} FramePart;

/* The frames of one way to chat. Those of a turn are without a thought and with one. */
typedef struct {
    int64_t refusal;     /* where the reason starts why there are none, or -1 */
    int64_t phase;       /* where the answer begins; see `Phase` in `chat/thoughts.py` */
    int64_t drops_space; /* whether the answer's first token loses its space */
    Range alone, first[2], middle[2], last;
    Range triggers; /* as FrameParts: the texts that the template looks for in a message */
} ChatFrames;

/* The text of each slot of a frame. */
typedef struct {
    Text of[SLOT_COUNT];
} Slots;

static inline Text stored_text(const lmcast_model *model, Range range) { return (Text){ITEMS(model, range), (size_t)range.size}; }

/* Return 0 if a reason's start is -1, and else fail with that reason. */
int32_t refuse(const lmcast_model *model, int64_t reason);

/* Add a frame's characters to a buffer, and return a status. It ends at a slot whose bytes are NULL. */
int32_t render_frame(const lmcast_model *model, Range frame, const Slots *slots, Buffer *characters);

/* A conversation is stored as a system message, and each turn's question, thought and answer.
 * Each is its size as 64 bits, and its bytes, padded to whole words. */
void add_message(Buffer *chat, Text message);
Text next_message(Text *chat);

/* Return how many turns a stored conversation has, or -1 if it is malformed. */
int32_t count_turns(Text chat);

#endif
