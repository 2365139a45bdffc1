// The emulator's settings, which are environment variables, read once.
#pragma once

#include <string>

#include "tests/emu/machine/chip.h"
#include "tests/emu/machine/launch.h"

namespace emu
{

constexpr int max_devices = 32;

struct Settings {
    const Chip *chip; // EMU_CHIP: sm_75, sm_80, sm_86 (the default), sm_89, sm_90 or sm_120
    int devices;      // EMU_DEVICES: 1 by default, all peers. With 0, cuInit finds no device.
    uint64_t memory;  // EMU_MEMORY: each device's bytes, 80 GiB by default, counted by process
    uint64_t seed;    // EMU_SEED: of every order. Where a poll ends depends on the clock too.
    // EMU_REPLACE=image=library,... runs another library's kernels, by name or path, for an image.
    std::string replace;

    // Injected faults. Each of the next four is a prefix of names.
    std::string wrong; // EMU_WRONG: these kernels store wrong values
    std::string hang;  // EMU_HANG: these kernels never finish
    std::string crash; // EMU_CRASH: these kernels fail with an illegal address
    // EMU_REFUSE: these driver functions, if they need a context, return CUDA_ERROR_INVALID_VALUE.
    // The context stays usable.
    std::string refuse;
    std::string fault_when; // EMU_FAULT_WHEN: those four apply only while this file exists
    std::string stall_when; // EMU_STALL_WHEN: cuMemSetAccess and cuMemUnmap wait while this exists
    uint64_t init_ms;       // EMU_INIT_MS: how long a process's first cuInit takes
    int faulty_device;      // EMU_FAULTY_DEVICE: the one device with the faults, or max_devices

    int node;         // EMU_NODE: up to 255. Other nodes have other GPUs, by UUID and to NCCL.
    bool nccl_silent; // EMU_NCCL_SILENT=1: a peer that is gone gives no error, and is waited for
    bool mps;         // EMU_MPS=1: the devices say that MPS is on, and nothing else changes

    // EMU_TRACE: a folder, through which a test can count another process's calls. While it has a
    // file named for a process's id, that gets a line for each of its host waits ("wait 0") and
    // each copy that it enqueues ("upload", "download" or "copy", and the bytes).
    std::string trace;
};

// Reads them, the first time. A bad one ends the process.
EMU_VISIBLE const Settings &settings();

// Whether the fault that a setting asks for by `prefix` now applies to this kernel or function.
bool is_injected(const std::string &prefix, std::string_view name, int device);

// See EMU_TRACE.
void trace(const char *event, size_t bytes = 0);

} // namespace emu
