#include "tests/emu/driver/settings.h"

#include <fcntl.h>
#include <unistd.h>

#include <charconv>
#include <cstdio>

#include "tests/emu/machine/report.h"

namespace emu
{
namespace
{

std::string text(const char *name)
{
    const char *value = getenv(name);
    return value ? value : "";
}

uint64_t number(const char *name, uint64_t fallback, uint64_t most = UINT64_MAX)
{
    std::string digits = text(name);
    if (digits.empty())
        return fallback;
    uint64_t value = 0;
    const char *end = digits.data() + digits.size();
    auto parsed = std::from_chars(digits.data(), end, value);
    if (parsed.ec != std::errc() || parsed.ptr != end || value > most)
        give_up(name, " is not a whole number in its range");
    return value;
}

const Chip *chip_named(const std::string &name)
{
    for (const Chip &chip : chips)
        if (name == "sm_" + std::to_string(chip.capability))
            return &chip;
    give_up("EMU_CHIP names no chip that is known: ", name.c_str());
}

} // namespace

const Settings &settings()
{
    static const Settings &read = *new Settings{
        chip_named(text("EMU_CHIP").empty() ? "sm_86" : text("EMU_CHIP")),
        static_cast<int>(number("EMU_DEVICES", 1, max_devices)),
        number("EMU_MEMORY", uint64_t{80} << 30),
        number("EMU_SEED", 0),
        text("EMU_REPLACE"),
        text("EMU_WRONG"),
        text("EMU_HANG"),
        text("EMU_CRASH"),
        text("EMU_REFUSE"),
        text("EMU_FAULT_WHEN"),
        text("EMU_STALL_WHEN"),
        number("EMU_INIT_MS", 0),
        static_cast<int>(number("EMU_FAULTY_DEVICE", max_devices, max_devices - 1)),
        static_cast<int>(number("EMU_NODE", 0, UINT8_MAX)),
        number("EMU_NCCL_SILENT", 0, 1) == 1,
        number("EMU_MPS", 0, 1) == 1,
        text("EMU_TRACE"),
    };
    return read;
}

bool is_injected(const std::string &prefix, std::string_view name, int device)
{
    int faulty = settings().faulty_device;
    const std::string &trigger = settings().fault_when;
    return !prefix.empty() && name.rfind(prefix, 0) == 0 &&
           (faulty == max_devices || faulty == device) &&
           (trigger.empty() || access(trigger.c_str(), F_OK) == 0);
}

void trace(const char *event, size_t bytes)
{
    if (settings().trace.empty())
        return;
    std::string path = settings().trace + "/" + std::to_string(getpid());
    int file = open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (file < 0)
        return;
    dprintf(file, "%s %zu\n", event, bytes);
    close(file);
}

} // namespace emu
