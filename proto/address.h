// Addresses, as both ends write them: unix:PATH, unix:@ABSTRACT_NAME or tcp:HOST:PORT.
#pragma once

#include <sys/socket.h>

#include "base/fault.h"

#define ADDRESS_MAX_ENDPOINTS 8

typedef struct {
    struct sockaddr_storage socket;
    socklen_t length;
} endpoint;

// A host name may stand for several endpoints.
typedef struct {
    endpoint at[ADDRESS_MAX_ENDPOINTS];
    int count;
} endpoints;

bool address_resolve(const char *address, endpoints *found, fault *why);

typedef struct {
    char text[256];
} address_text;

// $ATTND_ADDRESS, else a socket in $XDG_RUNTIME_DIR, else one in /tmp named for the user.
address_text address_default(void);

address_text address_format(const endpoint *where);
