#include "errors.h"

#include <stdarg.h>
#include <stdio.h>

#include "lmcast.h"

static _Thread_local struct {
    int32_t status;
    char text[400];
} latest;

int32_t fail(int32_t status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(latest.text, sizeof latest.text, format, arguments);
    va_end(arguments);
    return latest.status = status;
}

int32_t bad_argument(void) {
    latest.status = 0;
    return LMCAST_BAD_ARGUMENT;
}

const char *lmcast_error(int32_t status) {
    if (status < 0 && status == latest.status) return latest.text;
    switch (status) {
    case LMCAST_BAD_ARGUMENT: return "an argument is null, empty or out of range";
    case LMCAST_NO_MEMORY: return "memory or threads have run out";
    case LMCAST_UNREADABLE: return "cannot read weights.bin, native.bin or the device's files in that folder";
    case LMCAST_DAMAGED: return "the bundle is damaged, or is not this library's; copy it again";
    case LMCAST_WRONG_CPU: return "this CPU lacks the bundle's instructions; compile it with another --target";
    case LMCAST_NEEDS_PYTHON: return "the bundle has shards or a device that is not in C, and so runs only from Python";
    case LMCAST_FULL: return "the sequence would pass the context";
    case LMCAST_NO_LOGITS: return "there are no finite logits; feed something, and then step";
    case LMCAST_NOT_FINITE: return "the model's results are not finite; compile it with --kv f32, or else --quant f32";
    case LMCAST_NO_DEVICE: return "the device's library cannot be loaded";
    case LMCAST_WRONG_DEVICE: return "the library is of another device or version";
    case LMCAST_DEVICE_FAILED: return "the device has failed";
    case LMCAST_BAD_TEXT: return "the text is not valid UTF-8";
    case LMCAST_UNSUPPORTED: return "the bundle cannot do that from C";
    case LMCAST_BAD_STATE: return "the state file cannot be used";
    case LMCAST_UNWRITABLE: return "the state file cannot be written";
    default: return status < 0 ? "an unknown error" : "no error";
    }
}
