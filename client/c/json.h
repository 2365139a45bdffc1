// A message as one line of JSON, with the schema's field names.
#pragma once

#include <protobuf-c/protobuf-c.h>

// For messages of strings, 64-bit integers and such messages. Free the text. NULL without memory.
char *json_from_message(const ProtobufCMessage *message);
