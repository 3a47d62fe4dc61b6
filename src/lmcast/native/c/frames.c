#include "frames.h"

#include <string.h>

#include "errors.h"
#include "system.h"
#include "tokenizer.h"

int32_t refuse(const lmcast_model *model, int64_t reason) {
    return reason < 0 ? 0 : fail(LMCAST_UNSUPPORTED, "%s", (const char *)model->data + reason);
}

static Text trimmed(Text text, const FramePart *part) {
    if (part->start_trim == TRIM_SPACE) text = text_from(text, leading_space(text));
    while (part->start_trim == TRIM_NEWLINES && text.size && *text.bytes == '\n') text = text_from(text, 1);
    if (part->end_trim == TRIM_SPACE) text.size -= trailing_space(text);
    while (part->end_trim == TRIM_NEWLINES && text.size && text.bytes[text.size - 1] == '\n') text.size--;
    return text;
}

int32_t render_frame(const lmcast_model *model, Range frame, const Slots *slots, Buffer *characters) {
    int32_t status = 0;
    for (const FramePart *part = ITEMS(model, frame), *end = part + COUNT(FramePart, frame); !status && part < end;
         part++) {
        Text text = stored_text(model, part->text);
        char date[256];
        if (part->slot == SLOT_DATE) text = (Text){date, format_now(date, sizeof date, text.bytes)};
        else if (part->slot != SLOT_FIXED) text = slots->of[part->slot];
        if (!text.bytes) break;
        status = add_characters(characters, trimmed(text, part), part->slot == SLOT_FIXED || part->slot == SLOT_RAW);
        if (part->end_trim == TRIM_SPACE_SO_FAR) drop_trailing_space(characters);
    }
    return status;
}

void add_message(Buffer *chat, Text message) {
    append(chat, &(uint64_t){message.size}, sizeof(uint64_t));
    append(chat, message.bytes, message.size);
    append(chat, &(uint64_t){0}, -message.size % 8);
}

Text next_message(Text *chat) {
    if (!chat->size) return (Text){"", 0};
    Text message = {chat->bytes + sizeof(uint64_t), (size_t)*(const uint64_t *)chat->bytes};
    *chat = text_from(*chat, sizeof(uint64_t) + message.size + -message.size % 8);
    return message;
}

int32_t count_turns(Text chat) {
    int32_t messages = 0;
    for (; chat.size; messages++)
        if (*(const uint64_t *)chat.bytes > chat.size - sizeof(uint64_t) || !is_utf8(next_message(&chat))) return -1;
    return !messages || messages % 3 == 1 ? messages / 3 : -1;
}
