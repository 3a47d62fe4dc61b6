/* Runs a program for lmcast.h: its kernels on the CPU, and its segments on the device. */
#include "devices.h"
#include "profile.h"
#include "system.h"

/* Run some of a program's kernels. For a profile, they go one at a time. */
static void run_kernels(const lmcast_model *model, int32_t program, int32_t rows, int32_t wanted, int32_t first,
                        int32_t end) {
    if (!model->times) lmcast_session_run(model->session, program, rows, wanted, first, end);
    for (int32_t index = first; model->times && index < end; index++) {
        double start = seconds_now();
        lmcast_session_run(model->session, program, rows, wanted, index, index + 1);
        add_launch_time(model, program, index, seconds_now() - start);
    }
}

int32_t run_entry(const lmcast_model *model, Entry entry, int64_t rows, int64_t wanted) {
    int32_t program = (int32_t)standalone.first_programs[entry], next = 0;
    while (compiled.programs[program].rows < rows) program++;
    const DeviceLaunch *launch = ITEMS(model, standalone.device_launches);
    for (const DeviceLaunch *end = launch + COUNT(DeviceLaunch, standalone.device_launches); launch < end; launch++) {
        if (launch->program != program) continue;
        run_kernels(model, program, (int32_t)rows, (int32_t)wanted, next, (int32_t)launch->index);
        int32_t status = run_on_device(model, launch, rows, wanted);
        if (status) return status;
        next = (int32_t)launch->index + 1;
    }
    run_kernels(model, program, (int32_t)rows, (int32_t)wanted, next, compiled.programs[program].launch_count);
    return 0;
}
