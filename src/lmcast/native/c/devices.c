#include "devices.h"

#include <stdlib.h>

#include "errors.h"
#include "lmcast_device.h"
#include "profile.h"
#include "system.h"

enum { DEVICE_WEIGHTS, DEVICE_STATE, DEVICE_SCRATCH };

struct Device {
    void *library, *handle;
    const lmcast_device *table;
    bool is_open;
    uint64_t buffers[3], *addresses;
    double *seconds;
    struct {
        lmcast_segment segment;
        void *program;
    } loaded[];
};

static int32_t checked(const char *task, const char *message) {
    return message ? fail(LMCAST_DEVICE_FAILED, "the device failed to %s: %s", task, message) : 0;
}

/* Load a library, and check that its table is whole, of this version, and the right device's. */
static int32_t find_table(Device *device, const char *path, const char *name) {
    if (!(device->library = open_library(path)))
        return fail(LMCAST_NO_DEVICE, "cannot load the device's library: %s", library_error());
    const lmcast_device *(*exported)(void) = library_symbol(device->library, "lmcast_device_table");
    const lmcast_device *t = device->table = exported ? exported() : NULL;
    if (!t) return fail(LMCAST_WRONG_DEVICE, "%s is no device: it gives no lmcast_device_table", path);
    if (t->version != LMCAST_DEVICE_VERSION)
        return fail(LMCAST_WRONG_DEVICE, "%s is for version %lld of lmcast_device.h, and the bundle for version %d",
                    path, (long long)t->version, LMCAST_DEVICE_VERSION);
    if (!(t->describe && t->open && t->close && t->allocate && t->write && t->read && t->load && t->run))
        return fail(LMCAST_WRONG_DEVICE, "the table of %s lacks a function", path);
    const lmcast_device_info *info = t->describe();
    if (!info || !info->name || strcmp(info->name, name))
        return fail(LMCAST_WRONG_DEVICE, "the bundle is for the device %s, and %s is another", name, path);
    return 0;
}

static int32_t find_own_table(Device *device, const char *folder, const char *name) {
    const Standalone *s = &standalone;
    if (!*s->device_library)
        return fail(LMCAST_NO_DEVICE, "the bundle has no library of the device %s for this machine; name one", name);
    int32_t status = read_file(folder, s->device_library, s->device_library_file, NULL, NULL, NULL);
    char *path = status ? NULL : path_in(folder, s->device_library);
    if (!status) status = path ? find_table(device, path, name) : LMCAST_NO_MEMORY;
    free(path);
    return status;
}

/* A bare name is a file in the current folder, as it is for Python, and is not searched for. */
static int32_t find_given_table(Device *device, const char *library, const char *name) {
    if (strpbrk(library, "/\\")) return find_table(device, library, name);
    char *path = path_in(".", library);
    int32_t status = path ? find_table(device, path, name) : LMCAST_NO_MEMORY;
    free(path);
    return status;
}

static int32_t write_weights(void *context, int64_t offset, const void *bytes, int64_t size) {
    Device *device = context;
    return checked(
        "copy", device->table->write(device->handle, device->buffers[DEVICE_WEIGHTS] + (uint64_t)offset, bytes, size));
}

static int32_t load_segments(const lmcast_model *model, Device *device) {
    const Segment *segments = ITEMS(model, standalone.device_segments);
    int64_t most = 1; /* no segment has more ops than tensors */
    for (int64_t i = 0; i < COUNT(Segment, standalone.device_segments); i++) {
        const Segment *s = &segments[i];
        lmcast_segment *segment = &device->loaded[i].segment;
        *segment = (lmcast_segment){COUNT(lmcast_tensor, s->tensors),
                                    COUNT(lmcast_op, s->ops),
                                    ITEMS(model, s->tensors),
                                    ITEMS(model, s->ops),
                                    s->may_round,
                                    s->code.size,
                                    s->code.size ? ITEMS(model, s->code) : NULL};
        if (segment->tensor_count > most) most = segment->tensor_count;
        if (checked("load a segment", device->table->load(device->handle, segment, &device->loaded[i].program)))
            return LMCAST_DEVICE_FAILED;
    }
    device->addresses = calloc((size_t)most, sizeof(uint64_t));
    device->seconds = calloc((size_t)most, sizeof(double));
    return device->addresses && device->seconds ? 0 : LMCAST_NO_MEMORY;
}

int32_t open_device(lmcast_model *model, const char *folder, const char *library, int32_t threads) {
    const Standalone *s = &standalone;
    size_t count = (size_t)COUNT(Segment, s->device_segments);
    if (!count)
        return library ? fail(LMCAST_WRONG_DEVICE, "the bundle runs nothing on a device, so it takes no %s", library)
                       : 0;
    Device *device = model->device = calloc(1, sizeof *device + count * sizeof *device->loaded);
    if (!device) return LMCAST_NO_MEMORY;
    const char *name = (const char *)model->data + s->device_name;
    int32_t status = library ? find_given_table(device, library, name) : find_own_table(device, folder, name);
    if (!status)
        status = checked(
            "open", device->table->open(&(lmcast_device_options){.threads = threads, .ranks = 1}, &device->handle));
    device->is_open = !status;
    for (int i = DEVICE_WEIGHTS; !status && i <= DEVICE_SCRATCH; i++)
        if (s->device_sizes[i])
            status = checked("allocate memory",
                             device->table->allocate(device->handle, s->device_sizes[i], &device->buffers[i]));
    if (!status) status = read_file(folder, "device.bin", s->device_weights, NULL, write_weights, device);
    return status ? status : load_segments(model, device);
}

void close_device(lmcast_model *model) {
    Device *device = model->device;
    if (!device) return;
    if (device->is_open) device->table->close(device->handle);
    if (device->library) close_library(device->library);
    free(device->addresses), free(device->seconds), free(device);
}

/* Copy some tensors to the device, or from it. Rows that are apart on the host go one at a time. */
static int32_t copy(const lmcast_model *model, const lmcast_segment *segment, const lmcast_call *call, Range copies,
                    bool to_device) {
    const Device *device = model->device;
    for (const Copy *c = ITEMS(model, copies), *end = c + COUNT(Copy, copies); c < end; c++) {
        int64_t rows = lmcast_rows(&segment->tensors[c->tensor], call), together = c->pitch == c->size ? rows : 1;
        for (int64_t row = 0; row < rows; row += together) {
            uint8_t *host = (uint8_t *)model->buffers[c->buffer] + c->offset + row * c->pitch;
            uint64_t address = call->addresses[c->tensor] + (uint64_t)(row * c->size);
            const char *message = to_device ? device->table->write(device->handle, address, host, together * c->size)
                                            : device->table->read(device->handle, host, address, together * c->size);
            if (message) return checked("copy", message);
        }
    }
    return 0;
}

/* Return how many positions lie from the first that the sequence's rows see to the last. */
static int64_t attended_length(const lmcast_model *model, const DeviceLaunch *launch, int64_t rows) {
    const int32_t *lasts = (const int32_t *)((uint8_t *)model->buffers[LMCAST_INPUTS] + launch->lasts);
    int64_t lowest = lasts[0], highest = lasts[0];
    for (int64_t row = 1; row < rows; row++) {
        if (lasts[row] < lowest) lowest = lasts[row];
        if (lasts[row] > highest) highest = lasts[row];
    }
    return highest + 1 - (launch->window && lowest >= launch->window ? lowest + 1 - launch->window : 0);
}

/* Add a run's seconds to the profile: by kernel if the device says, and else as a whole. */
static int32_t count_times(const lmcast_model *model, int64_t index, double whole) {
    const Device *device = model->device;
    const Segment *stored = (const Segment *)ITEMS(model, standalone.device_segments) + index;
    if (!device->table->times) return add_time(model, stored->whole_line, 1, whole), 0;
    const lmcast_segment *segment = &device->loaded[index].segment;
    const int64_t *lines = ITEMS(model, stored->op_lines);
    memset(device->seconds, 0, (size_t)segment->op_count * sizeof(double));
    const char *message = device->table->times(device->handle, device->loaded[index].program, device->seconds);
    for (int64_t i = 0; !message && i < segment->op_count; i++)
        add_time(model, lines[i], segment->ops[i].kernel_ops > 0, device->seconds[i]);
    return checked("report its times", message);
}

int32_t run_on_device(const lmcast_model *model, const DeviceLaunch *launch, int64_t rows, int64_t wanted) {
    const Device *device = model->device;
    if (!wanted && (launch->each == EACH_ROW || (launch->each == EACH_STEP && launch->on_wanted_rows))) return 0;
    lmcast_call call = {launch->each == EACH_ROW ? 1 : rows, launch->each == EACH_SEQUENCE ? 0 : wanted,
                        device->addresses};
    int64_t length = launch->each == EACH_SEQUENCE ? attended_length(model, launch, rows) : 0;
    const Variant *variant = ITEMS(model, launch->variants), *last = variant + COUNT(Variant, launch->variants) - 1;
    while (variant < last && (variant->rows < call.rows || variant->length < length)) variant++;

    const lmcast_segment *segment = &device->loaded[variant->segment].segment;
    const Place *places = ITEMS(model, variant->places);
    for (int64_t i = 0; i < segment->tensor_count; i++)
        device->addresses[i] = device->buffers[places[i].buffer] + (uint64_t)places[i].offset;
    double start = seconds_now();
    int32_t status = copy(model, segment, &call, variant->inputs, true);
    double copied = seconds_now();
    if (!status)
        status = checked("run", device->table->run(device->handle, device->loaded[variant->segment].program, &call));
    double ran = seconds_now();
    if (!status) status = copy(model, segment, &call, variant->outputs, false);
    if (status || !model->times) return status;
    add_launch_time(model, launch->program, launch->index, seconds_now() - ran + copied - start);
    return count_times(model, variant->segment, ran - copied);
}
