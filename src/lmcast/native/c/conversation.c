/* The conversation of lmcast.h. Each turn renders all of it, as Python does, and the sequence keeps
 * the tokens that have not changed. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "answer.h"
#include "errors.h"
#include "tokenizer.h"

#define PENALISED_TOKENS 64 /* by default */

static const ChatFrames *frames_for(const lmcast_model *model, Text system, bool skips_thought) {
    return (const ChatFrames *)ITEMS(model, standalone.chat_frames) + 2 * (system.size > 0) + skips_thought;
}

static const ChatFrames *own_frames(const lmcast_model *model) {
    Text chat = text_of(&model->chat);
    return frames_for(model, next_message(&chat), model->skips_thought);
}

/* Check a message that is to fill a slot of some frames, and return a status. */
static int32_t check_message(const lmcast_model *model, const ChatFrames *frames, Slot slot, const char *bytes,
                             int32_t size) {
    if (refuse(model, frames->refusal)) return LMCAST_UNSUPPORTED;
    if (size < 0 || (size && !bytes)) return bad_argument();
    Text text = {bytes, (size_t)size};
    if (check_bytes(model, size)) return LMCAST_FULL;
    if (!is_utf8(text)) return LMCAST_BAD_TEXT;
    bool may_be_blank = slot == SLOT_ANSWER || (slot == SLOT_SYSTEM && !size);
    if (!may_be_blank && leading_space(text) == text.size) return fail(LMCAST_BAD_ARGUMENT, "the message is blank");
    for (const FramePart *part = ITEMS(model, frames->triggers), *end = part + COUNT(FramePart, frames->triggers);
         part < end; part++) {
        Text trigger = stored_text(model, part->text);
        if (part->slot == slot && find_text(text, trigger, false) < text.size)
            return fail(LMCAST_UNSUPPORTED,
                        "the chat template takes \"%s\" in a message as a command, which works only from Python",
                        trigger.bytes);
    }
    return 0;
}

/* Return the stored turns that follow the first `count` of them. */
static Text turns_after(const lmcast_model *model, int32_t count) {
    Text chat = text_of(&model->chat);
    for (int32_t i = 0; i < 1 + 3 * count; i++) next_message(&chat);
    return chat;
}

/* Tokenize a system message, some stored turns and a question. Without a question, end before it. */
static int32_t tokenize_chat(const lmcast_model *model, const ChatFrames *frames, Text system, Text turns,
                             Text question, Buffer *tokens) {
    Buffer characters = {0};
    Slots slots = {.of[SLOT_SYSTEM] = system};
    int32_t status = 0, count = 0;
    for (; !status && turns.size; count++) {
        for (Slot slot = SLOT_QUESTION; slot <= SLOT_ANSWER; slot++) slots.of[slot] = next_message(&turns);
        status = render_frame(model, (count ? frames->middle : frames->first)[slots.of[SLOT_THOUGHT].size > 0], &slots,
                              &characters);
    }
    slots.of[SLOT_QUESTION] = question;
    if (!status) status = render_frame(model, count ? frames->last : frames->alone, &slots, &characters);
    tokens->size = 0;
    if (!status) status = tokenize_characters(ITEMS(model, standalone.tokenizer), &characters, tokens);
    free(characters.bytes);
    return status;
}

static int32_t count_of(const Buffer *tokens) { return (int32_t)(tokens->size / sizeof(int32_t)); }

static void replace_chat(lmcast_model *model, Buffer chat, int32_t turns) {
    free(model->chat.bytes);
    model->chat = chat;
    model->info.turns = turns;
}

int32_t lmcast_start_chat(lmcast_model *model, const char *system, int32_t bytes, int32_t skips_thought) {
    if (!model) return bad_argument();
    Text text = {system, (size_t)bytes};
    const ChatFrames *frames = frames_for(model, text, skips_thought);
    Buffer tokens = {0}, chat = {0};
    int32_t status = check_message(model, frames, SLOT_SYSTEM, system, bytes);
    if (!status) status = tokenize_chat(model, frames, text, (Text){0}, (Text){0}, &tokens);
    if (!status) add_message(&chat, text);
    if (chat.failed) status = LMCAST_NO_MEMORY;
    const int32_t *ids = (int32_t *)tokens.bytes, count = count_of(&tokens);
    bool changes = !status && shared_length(model, ids, count) < count;
    if (changes) status = replace_tokens(model, ids, count);
    free(tokens.bytes);
    if (status) {
        free(chat.bytes);
        return status;
    }
    replace_chat(model, chat, 0);
    model->skips_thought = skips_thought;
    return changes;
}

/* Add a turn to the conversation, in place of so many of the oldest. */
static int32_t store_turn(lmcast_model *model, int32_t forgotten, Text question, Text thought, Text answer) {
    Text old = text_of(&model->chat), kept = turns_after(model, forgotten);
    Buffer chat = {0};
    add_message(&chat, next_message(&old));
    append(&chat, kept.bytes, kept.size);
    add_message(&chat, question), add_message(&chat, thought), add_message(&chat, answer);
    if (chat.failed) {
        free(chat.bytes);
        return LMCAST_NO_MEMORY;
    }
    replace_chat(model, chat, model->info.turns + 1 - forgotten);
    return 0;
}

int32_t lmcast_add_turn(lmcast_model *model, const char *question, int32_t question_bytes, const char *answer,
                        int32_t answer_bytes) {
    int32_t status =
        model ? check_message(model, own_frames(model), SLOT_QUESTION, question, question_bytes) : bad_argument();
    if (!status) status = check_message(model, own_frames(model), SLOT_ANSWER, answer, answer_bytes);
    return status ? status
                  : store_turn(model, 0, (Text){question, (size_t)question_bytes}, (Text){0},
                               (Text){answer, (size_t)answer_bytes});
}

int32_t lmcast_keep_turns(lmcast_model *model, int32_t count) {
    if (!model || count < 0 || count > model->info.turns) return bad_argument();
    model->chat.size -= turns_after(model, count).size;
    model->info.turns = count;
    return 0;
}

static int32_t check_reply(const lmcast_reply *r) {
    bool are_finite =
        isfinite(r->temperature) && isfinite(r->repeat_penalty) && r->temperature >= 0 && r->repeat_penalty >= 0;
    bool are_probabilities = r->top_p >= 0 && r->top_p <= 1 && r->min_p >= 0 && r->min_p <= 1;
    bool are_counts = r->top_k >= 0 && r->max_tokens >= 0 && r->repeat_last_n >= -1 && r->stop_count >= 0;
    if (!are_finite || !are_probabilities || !are_counts || (r->stop_count && !r->stops)) return bad_argument();
    for (int32_t i = 0; i < r->stop_count; i++) {
        if (!r->stops[i] || !*r->stops[i]) return fail(LMCAST_BAD_ARGUMENT, "a stop string is empty");
        if (!is_utf8((Text){r->stops[i], strlen(r->stops[i])})) return LMCAST_BAD_TEXT;
    }
    return 0;
}

/* Tokenize the prompt for a question, without so many of the oldest turns. */
static int32_t tokenize_prompt(const lmcast_model *model, int32_t forgotten, Text question, Buffer *tokens) {
    Text chat = text_of(&model->chat), system = next_message(&chat);
    return tokenize_chat(model, own_frames(model), system, turns_after(model, forgotten), question, tokens);
}

/* Make the sequence the prompt for a question. Return how many of the oldest turns it leaves out. */
static int32_t place_prompt(lmcast_model *model, Text question, const lmcast_reply *reply) {
    int32_t context = model->info.context,
            room = reply->max_tokens && reply->max_tokens < context / 4 ? reply->max_tokens : context / 4;
    Buffer tokens = {0};
    /* Bisect for the fewest turns to forget. Mostly that is none, so none is tried first. */
    int32_t fewest = 0, most = reply->forgets ? model->info.turns : 0, status = 0, tried = -1;
    while (!status && fewest < most) {
        tried = tried < 0 ? 0 : fewest + (most - fewest) / 2;
        status = tokenize_prompt(model, tried, question, &tokens);
        if (count_of(&tokens) <= context - room) most = tried;
        else fewest = tried + 1;
    }
    if (!status && tried != fewest) status = tokenize_prompt(model, fewest, question, &tokens);
    if (!status) status = replace_tokens(model, (int32_t *)tokens.bytes, count_of(&tokens));
    free(tokens.bytes);
    return status ? status : fewest;
}

/* Penalise each of the latest tokens once. `seen` has a zero for each token, before and after. */
static void penalise(lmcast_model *model, const lmcast_reply *reply, uint8_t *seen) {
    int32_t length = model->info.length, count = reply->repeat_last_n ? reply->repeat_last_n : PENALISED_TOKENS;
    const int32_t *end = model->tokens + length, *first = count < 0 || count > length ? model->tokens : end - count;
    float *logits = lmcast_logits(model), penalty = (float)reply->repeat_penalty;
    for (const int32_t *token = first; token < end; token++) {
        if (!seen[*token]) logits[*token] = logits[*token] > 0 ? logits[*token] / penalty : logits[*token] * penalty;
        seen[*token] = 1;
    }
    for (const int32_t *token = first; token < end; token++) seen[*token] = 0;
}

/* Return a number in [0, 1) from the SplitMix64 generator. */
static double next_uniform(uint64_t *state) {
    uint64_t z = *state += 0x9E3779B97F4A7C15u;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return (double)((z ^ z >> 31) >> 11) * 0x1p-53;
}

/* Draw an answer's tokens, and return why it has ended, or a status. */
static int32_t generate(lmcast_model *model, const lmcast_reply *reply, Answer *answer, uint8_t *seen) {
    uint64_t random = reply->seed;
    for (int32_t drawn = 1;; drawn++) {
        int32_t status = lmcast_step(model);
        if (status) return status;
        if (seen) penalise(model, reply, seen);
        int32_t token = lmcast_sample(model, reply->temperature, reply->top_k, reply->top_p ? reply->top_p : 1,
                                      reply->min_p, next_uniform(&random));
        model->has_logits = false; /* they may have been changed */
        if (token < 0) return token;
        bool is_end = lmcast_is_end(model, token),
             is_cut = drawn == reply->max_tokens || model->info.length == model->info.context;
        if ((status = read_token(answer, is_end ? -1 : token, is_end || is_cut))) return status;
        if (answer->end || is_end || is_cut) return answer->end ? answer->end : is_end ? LMCAST_ENDED : LMCAST_CUT_OFF;
        if ((status = lmcast_feed_tokens(model, &token, 1))) return status;
    }
}

int32_t lmcast_chat(lmcast_model *model, const char *message, int32_t bytes, const lmcast_reply *reply) {
    int32_t status = model && reply ? check_reply(reply) : bad_argument();
    if (status || (status = check_message(model, own_frames(model), SLOT_QUESTION, message, bytes))) return status;
    Text question = {message, (size_t)bytes};
    uint8_t *seen = NULL;
    if (reply->repeat_penalty && !(seen = calloc((size_t)compiled.vocabulary, 1))) return LMCAST_NO_MEMORY;
    int32_t forgotten = place_prompt(model, question, reply);
    Answer answer = start_answer(model, reply, own_frames(model));
    int32_t end = forgotten < 0 ? forgotten : keep_snapshot(model);
    if (!end) end = generate(model, reply, &answer, seen);
    if (end >= 0) status = store_turn(model, forgotten, question, text_of(&answer.thought), text_of(&answer.text));
    free_answer(&answer), free(seen);
    return status ? status : end;
}
