// The messages on a mapped cache's lifeline: see MapCache in attnd.proto. No function blocks.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int64_t address, bytes; // a segment that has been freed has 0 bytes, and no descriptor
} segment_notice;

// `descriptor` may be -1. Sets errno on failure.
bool lifeline_send(int lifeline, segment_notice notice, int descriptor);
// False if no message waits, or if the process has no room for its descriptor: it then goes on
// waiting. *descriptor is -1 if it has none.
bool lifeline_receive(int lifeline, segment_notice *notice, int *descriptor);

// The worker's promise that its GPU work on the cache has ended, and the daemon's check for it.
void lifeline_send_release(int lifeline);
bool lifeline_has_release(int lifeline);
