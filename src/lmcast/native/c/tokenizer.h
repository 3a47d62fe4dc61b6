/* Turns text into tokens, by the tables that `native/text/tokenizer.py` compiles. */
#ifndef TOKENIZER_H
#define TOKENIZER_H

#include "text.h"

/* Add a text's characters to a buffer of them, and return a status. Unless the text `may_be_special`,
 * none of them will be a part of a special token. */
int32_t add_characters(Buffer *characters, Text text, bool may_be_special);

void drop_trailing_space(Buffer *characters);

/* Add the tokens of such characters to a buffer of tokens, and return a status. */
int32_t tokenize_characters(const uint32_t *tables, Buffer *characters, Buffer *tokens);

/* This is lmcast_tokenize, with the tables in place of the model. */
int32_t tokenize(const uint32_t *tables, const char *text, int32_t bytes, int32_t special, int32_t *tokens, int32_t room);

#endif
