/* Reads an answer while it is written, as `runtime/decoding.py` does for one without tools. */
#ifndef ANSWER_H
#define ANSWER_H

#include "frames.h"

typedef struct {
    const lmcast_model *model;
    const lmcast_reply *reply;
    int32_t place;    /* where in the answer `unread` begins */
    bool drops_space; /* from the next token that has text */
    Buffer bytes;     /* those of a character that is not complete yet */
    Buffer unread;    /* the characters that may yet turn out to be a mark */
    Buffer thought, text;
    size_t sent; /* the bytes of the text that the callback has had */
    int32_t end; /* LMCAST_STOPPED or LMCAST_CANCELLED, once it is so */
} Answer;

Answer start_answer(const lmcast_model *model, const lmcast_reply *reply, const ChatFrames *frames);

/* Take the next token, or -1 for none, and pass on what is then known. Return a status. */
int32_t read_token(Answer *answer, int32_t token, bool is_last);

void free_answer(Answer *answer);

#endif
