"""Attention as a service: the Python client of the attnd daemon."""

from attnd._cache import Cache, CacheStats, Sequence, Step
from attnd._client import Client
from attnd._default import connect, default_client, set_default_client
from attnd._errors import (
    Cancelled,
    DeadlineExceeded,
    Error,
    InvalidArgument,
    OutOfPages,
    PermissionDenied,
    ProtocolError,
    ResourceExhausted,
    SequenceLost,
    Unavailable,
    Unsupported,
)
from attnd._flash import flash_attn_func, flash_attn_varlen_func
from attnd._library import VERSION as _VERSION

__version__ = _VERSION

__all__ = [
    "Cache",
    "CacheStats",
    "Cancelled",
    "Client",
    "DeadlineExceeded",
    "Error",
    "InvalidArgument",
    "OutOfPages",
    "PermissionDenied",
    "ProtocolError",
    "ResourceExhausted",
    "Sequence",
    "SequenceLost",
    "Step",
    "Unavailable",
    "Unsupported",
    "connect",
    "default_client",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "set_default_client",
]
