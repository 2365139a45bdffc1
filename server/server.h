// The daemon: starts, serves until it is told to stop, and cleans up.
#pragma once

#include "server/settings.h"

// Prints "listening on ADDRESS" for each listener, on standard output, once all are ready.
bool server_run(const settings *chosen, fault *why);
