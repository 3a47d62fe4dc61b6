/* The C interface of a bundle's library. It chats, generates and embeds without Python, on the CPU
 * and on any device that lmcast_device.h reaches. Link to a bundle's liblmcast, or load it at run time.
 *
 * Within one version of the ABI, nothing here changes or goes away. A function that returns an
 * int32_t gives a negative status if it fails, and has then changed nothing. One thread at a time
 * may use a model. Any number of models may be open, each with one sequence, and they share one copy
 * of the weights. All text is UTF-8, and needs no terminator if its bytes are counted. A text for the
 * sequence gives LMCAST_FULL at once if it has over 128 bytes for each token of the context.
 *
 * A library from lmcast 0.1.0 lacks lmcast_open_with, lmcast_profile, all that follows
 * lmcast_token_bytes, and the last two fields of lmcast_info. */
#ifndef LMCAST_H
#define LMCAST_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

#define LMCAST_ABI 1

enum {
    LMCAST_BAD_ARGUMENT = -1,
    LMCAST_NO_MEMORY = -2,
    LMCAST_UNREADABLE = -3,
    LMCAST_DAMAGED = -4,
    LMCAST_WRONG_CPU = -5,
    LMCAST_NEEDS_PYTHON = -6,
    LMCAST_FULL = -7,
    LMCAST_NO_LOGITS = -8,
    LMCAST_NOT_FINITE = -9,
    LMCAST_NO_DEVICE = -10,
    LMCAST_WRONG_DEVICE = -11,
    LMCAST_DEVICE_FAILED = -12,
    LMCAST_BAD_TEXT = -13,
    LMCAST_UNSUPPORTED = -14,
    LMCAST_BAD_STATE = -15,
    LMCAST_UNWRITABLE = -16
};

typedef struct lmcast_model lmcast_model;

/* The facts about an open model. Later releases may add fields at the end. */
typedef struct {
    const char *target;                /* the instruction set that was chosen for this CPU */
    int32_t vocabulary;                /* the number of tokens, and so of logits */
    int32_t context;                   /* the most tokens that a sequence can have */
    int32_t length;                    /* the tokens that the sequence has now */
    int32_t adapters;                  /* the number of LoRA adapters that were compiled in */
    int32_t image_width, image_height; /* the size that lmcast_feed_pixels takes; 0 for a text model */
    int32_t image_length;              /* the tokens that one image adds to the sequence */
    int32_t turns;                     /* the questions and answers that the conversation has now */
    int32_t dimensions;                /* the values that lmcast_embed gives; 0 for other models */
} lmcast_info;

/* The choices for lmcast_open_with. A field that is 0 takes its default. */
typedef struct {
    int32_t threads; /* at most 1024; by default one on each performance core */
    int32_t context; /* at most the model's own or the compiled one; by default the compiled --context,
                      * or else as much of the model's own as fits in memory */
    int64_t memory;  /* the most bytes for the weights, the KV cache and the other buffers; by default
                      * the compiled --memory, or else what is free */
    const char *device; /* the path of the device's library, in place of the bundle's copy */
    int32_t profile;    /* whether to keep the times that lmcast_profile gives */
} lmcast_options;

/* A line of the profile: the time that one device has spent on one kind of kernel, or on copies. */
typedef struct {
    const char *device, *op;
    int64_t calls;
    double seconds;
} lmcast_time;

/* Return the library's LMCAST_ABI. Compare it with this header's before any other call. */
int32_t lmcast_abi(void);

/* Return a message that explains a status. For this thread's latest one, it may name the cause. */
const char *lmcast_error(int32_t status);

/* Read and check the bundle that this library came with, and start an empty sequence.
 * `threads` is at most 1024, or 0 for one on each performance core. */
int32_t lmcast_open(const char *folder, int32_t threads, lmcast_model **model);

/* Open a model as lmcast_open does, with further choices. LMCAST_NO_MEMORY may mean that the context
 * does not fit `memory`. */
int32_t lmcast_open_with(const char *folder, const lmcast_options *options, lmcast_model **model);

/* Stop the model's threads and free its memory. The model may be NULL. */
void lmcast_close(lmcast_model *model);

/* Return the facts about a model. They stay valid, and up to date, until it is closed. */
const lmcast_info *lmcast_describe(const lmcast_model *model);

/* Point to the lines of the profile, which stay up to date until the model is closed, and return their
 * count. The model must have been opened with `profile`. */
int32_t lmcast_profile(const lmcast_model *model, const lmcast_time **times);

/* Start an empty sequence and conversation. `adapter` counts the --lora options from 1, and 0 is none. */
int32_t lmcast_restart(lmcast_model *model, int32_t adapter);

/* Add tokens to the sequence. Nothing is computed until the next step.
 * An image's placeholder is a bad argument: lmcast_feed_pixels takes its place. */
int32_t lmcast_feed_tokens(lmcast_model *model, const int32_t *tokens, int32_t count);

/* Run the image tower, and add its results where a prompt has one tile's placeholders.
 * `rgb` is height x width x 3 bytes, resized to the size that lmcast_describe gives. */
int32_t lmcast_feed_pixels(lmcast_model *model, const uint8_t *rgb, int32_t width, int32_t height);

/* Compute all that has been fed since the last step. LMCAST_NOT_FINITE means that a value has passed
 * the range of its number format, so that there are no logits for this sequence. */
int32_t lmcast_step(lmcast_model *model);

/* Return the next token's logits, which the caller may change before sampling.
 * The result is NULL unless a step has come after the last feed. */
float *lmcast_logits(lmcast_model *model);

/* Draw a token from those logits. Temperature applies first, then top-k, top-p and min-p; 0, 1 and 0
 * turn those three off, and a temperature of 0 takes the largest logit. `uniform` is a random number
 * in [0, 1). A token that the model's source suppresses is never drawn. */
int32_t lmcast_sample(lmcast_model *model, double temperature, int32_t top_k, double top_p, double min_p,
                      double uniform);

/* Return 1 if a token ends an answer, and 0 if it does not. */
int32_t lmcast_is_end(const lmcast_model *model, int32_t token);

/* Point to a token's UTF-8, which may be a part of a character and has no terminator, and return its
 * length. That is 0 for a token that the tokenizer lacks. */
int32_t lmcast_token_bytes(const lmcast_model *model, int32_t token, const char **bytes);

/* Cut the sequence back to a length, which may not lie within an image. */
int32_t lmcast_rewind(lmcast_model *model, int32_t length);

/* Return how many tokens a text has, and write at most `room` of them. No BOS is added. The text can
 * spell a special token only with `special`. LMCAST_UNSUPPORTED means that the tokenizer could not be
 * compiled exactly, and lmcast_error says why. */
int32_t lmcast_tokenize(const lmcast_model *model, const char *text, int32_t bytes, int32_t special,
                        int32_t *tokens, int32_t room);

/* Add a text's tokens to the sequence. If that is empty, any BOS that the tokenizer adds comes first. */
int32_t lmcast_feed_text(lmcast_model *model, const char *text, int32_t bytes, int32_t special);

/* Takes some whole characters of an answer or of its thought. It returns 0 for more, or else the answer
 * ends. It must not change the model. */
typedef int32_t lmcast_callback(void *context, const char *text, int32_t bytes, int32_t is_thought);

/* The choices for one answer. With all of them 0, it takes the likeliest token until an end token comes. */
typedef struct {
    lmcast_callback *callback;
    void *context; /* for the callback */
    int32_t max_tokens;
    int32_t top_k;
    double temperature, top_p, min_p; /* as for lmcast_sample, but a top_p of 0 is off too */
    double repeat_penalty;
    int32_t repeat_last_n; /* the latest tokens that are penalised: 64 by default, and all with -1 */
    int32_t stop_count;
    const char *const *stops; /* the text ends before the first of these strings */
    uint64_t seed;            /* the same seed gives the same answer */
    int32_t forgets;          /* whether the oldest turns are dropped to leave room for the answer */
} lmcast_reply;

/* Why an answer has ended: an end token, a stop string, max_tokens or the context, or the callback. */
enum { LMCAST_ENDED, LMCAST_STOPPED, LMCAST_CUT_OFF, LMCAST_CANCELLED };

/* Start a conversation anew. With 0 bytes it has no system message, as it has before this is called.
 * `skips_thought` turns the chat template's `enable_thinking` off. Return 0 if the sequence begins with
 * the conversation's opening already, or else make it that opening and return 1. */
int32_t lmcast_start_chat(lmcast_model *model, const char *system, int32_t bytes, int32_t skips_thought);

/* Answer a user's message, add both to the conversation, and return why the answer has ended. No message
 * can spell a special token. The sequence becomes the conversation's, and only what has changed in it
 * is computed. A blank message is a bad argument. If the computing itself fails, the conversation is as
 * before, but the sequence is not. */
int32_t lmcast_chat(lmcast_model *model, const char *message, int32_t bytes, const lmcast_reply *reply);

/* Add a turn to the conversation whose answer is known already. */
int32_t lmcast_add_turn(lmcast_model *model, const char *question, int32_t question_bytes,
                        const char *answer, int32_t answer_bytes);

/* Take the conversation back to its first `count` turns. */
int32_t lmcast_keep_turns(lmcast_model *model, int32_t count);

/* Write a text's vector, which has the `dimensions` of lmcast_describe. `prompt` names one of the
 * model's prompts, such as "query", or is NULL. LMCAST_FULL means that the text is too long. */
int32_t lmcast_embed(lmcast_model *model, const char *text, int32_t bytes, const char *prompt, float *vector);

/* Compute the sequence, and save it with its state, its adapter and the conversation. Only its owner can
 * read the file. It appears whole, and replaces nothing but a saved state. */
int32_t lmcast_save_state(lmcast_model *model, const char *path);

/* Go on from a saved state. LMCAST_BAD_STATE means that the file is missing, damaged or another bundle's,
 * and LMCAST_FULL that its sequence is longer than the context. */
int32_t lmcast_load_state(lmcast_model *model, const char *path);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif

#ifdef __cplusplus
}
#endif

#endif
