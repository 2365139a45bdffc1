"""libattnd through ctypes, which releases the GIL around every call.

The constants, structs and prototypes mirror attnd.h, and test_header_mirror.py checks that they do.
The calls that compute attention go through _binding.py instead.
"""

import ctypes
import operator
import time
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any, ClassVar

from attnd._arguments import Result
from attnd._errors import BY_CODE, Error, OutOfPages, Unavailable

NATIVE = Path(__file__).parent / "_native"

PENDING = -1
FLOAT32, FLOAT16, BFLOAT16, BOOL, FLOAT8_E4M3 = 1, 2, 3, 4, 5
KV_AS_GIVEN, KV_FP8_E4M3, KV_INT8 = 0, 1, 2
SAVED_EXTRA = 2
MAPPING_UNSTATED, UNMAPPED, MAPPED, MAPPED_IF_PRIVATE = 0, 1, 2, 3
AFTER_KNOWN_IDS = -1

# Python sees Ctrl-C only between calls into C, so waits are cut into slices this long.
_WAIT_MS = 50
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 1.0


class _Sized(ctypes.Structure):
    """A struct that starts with its own size. A subclass's fields follow that."""

    _fields_: ClassVar[Any] = (("size", c_size_t),)

    def __init__(self, *values: object, **fields: object) -> None:
        super().__init__(ctypes.sizeof(self), *values, **fields)


class Options(_Sized):
    _fields_ = (
        ("timeout", c_double),
        ("token", c_char_p),
        ("tls_ca", c_char_p),
        ("trusted_network", c_bool),
    )


class Layer(ctypes.Structure):
    _fields_ = (
        ("kv_heads", c_int64),
        ("head_dim", c_int64),
        ("v_head_dim", c_int64),
        ("window", c_int64),
        ("latent", c_bool),
    )


class CacheConfig(_Sized):
    _fields_ = (
        ("name", c_char_p),
        ("fingerprint", c_char_p),
        ("layers", ctypes.POINTER(Layer)),
        ("layer_count", c_size_t),
        ("layer_size", c_size_t),
        ("dtype", c_int),
        ("page_size", c_int64),
        ("max_tokens", c_int64),
        ("rollback", c_int64),
        ("format", c_int),
        ("k_scale", ctypes.c_float),
        ("v_scale", ctypes.c_float),
        ("device", c_int64),
        ("mapping", c_int),
        ("model", c_char_p),
    )


class CacheStats(_Sized):
    _fields_ = (
        ("sequences", c_int64),
        ("tokens", c_int64),
        ("pages_used", c_int64),
        ("pages_evictable", c_int64),
        ("pages_free", c_int64),
        ("pages_limit", c_int64),
        ("bytes_used", c_int64),
        ("sequences_offloaded", c_int64),
        ("prefix_tokens", c_int64),
        ("pages_spilled", c_int64),
    )


class SequenceOptions(_Sized):
    _fields_ = (
        ("tokens", c_char_p),
        ("token_count", c_size_t),
        ("salt", c_char_p),
        ("name", c_char_p),
        ("lease", c_double),
    )


class SequenceInfo(_Sized):
    _fields_ = (
        ("length", c_int64),
        ("commits", c_int64),
        ("known_tokens", c_int64),
        ("pages", c_int64),
        ("lease_left", c_double),
        ("offloaded", c_bool),
        ("attached", c_bool),
        ("name", ctypes.c_char * 129),
    )


class StepOptions(_Sized):
    _fields_ = (
        ("idle_timeout", c_double),
        ("parents", c_char_p),
        ("parent_count", c_size_t),
        ("tokens", c_char_p),
        ("token_count", c_size_t),
    )


class Paths(_Sized):
    _fields_ = (
        ("counts", c_char_p),
        ("sequences", c_size_t),
        ("tokens", c_char_p),
        ("token_count", c_size_t),
    )


class DevicePages(_Sized):
    _fields_ = (
        ("table", c_void_p),
        ("begins", c_void_p),
        ("ends", c_void_p),
        ("width", c_size_t),
        ("max_end", c_int64),
    )


class Pages(_Sized):
    _fields_ = (
        ("table", c_void_p),
        ("begins", c_void_p),
        ("ends", c_void_p),
        ("sequences", c_size_t),
        ("width", c_size_t),
    )


class NanReport(_Sized):
    """attnd_report: the first result of a call that is not finite."""

    _fields_ = (
        ("found", c_bool),
        ("overflow", c_bool),
        ("late", c_bool),
        ("sequence", c_int64),
        ("head", c_int64),
        ("row", c_int64),
        ("tensor", ctypes.c_char * 16),
        ("culprit", ctypes.c_char * 16),
        ("message", ctypes.c_char * 400),
    )


class LastError(ctypes.Structure):
    """attnd_error"""

    _fields_ = (
        ("code", c_int),
        ("message", c_char_p),
        ("pages_needed", c_int64),
        ("pages_free", c_int64),
        ("retryable", c_bool),
    )


try:
    # It finds its kernels from the path that it is loaded by, so that must not be a link's.
    _shared_object = ctypes.CDLL(str((NATIVE / "libattnd.so").resolve()))
except OSError as cause:
    raise ImportError(
        f"attnd cannot load its C library ({cause}). It needs the system's protobuf-c and "
        "OpenSSL 3: on Debian, libprotobuf-c1 and libssl3. In a checkout, run `make setup`."
    ) from cause


def _function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    function = _shared_object[name]
    function.restype = result
    function.argtypes = arguments
    return function


def _request(name: str, *arguments: Any) -> Callable[..., int]:
    """A function that takes a client first and `attnd_call **` last."""
    return _function(name, c_int, c_void_p, *arguments, c_void_p)


VERSION: str = _function("attnd_version", c_char_p)().decode()

_last_error = _function("attnd_last_error", ctypes.POINTER(LastError))
_wait = _function("attnd_wait", c_int, c_void_p, c_int)
_call_free = _function("attnd_call_free", None, c_void_p)

connect = _function("attnd_connect", c_int, c_char_p, c_void_p, c_void_p, c_void_p)
disconnect = _function("attnd_disconnect", None, c_void_p)
close = _function("attnd_close", None, c_void_p)
is_connected = _function("attnd_is_connected", c_bool, c_void_p)
transport = _function("attnd_transport", c_char_p, c_void_p)
is_shared = _function("attnd_is_shared", c_bool, c_void_p, c_void_p)
alloc = _function("attnd_alloc", c_void_p, c_void_p, c_size_t)
use_device = _function("attnd_use_device", c_int, c_void_p, c_int)
synchronize = _function("attnd_synchronize", c_int, c_void_p)
alloc_dlpack = _function(
    "attnd_alloc_dlpack", c_void_p, c_void_p, c_int, c_void_p, c_int, c_int, c_void_p
)
free = _function("attnd_free", None, c_void_p)
libc_free = ctypes.CDLL(None).free

status_json = _request("attnd_status_json", c_void_p)
trim = _request("attnd_trim")
cache_open = _request("attnd_cache_open", c_void_p, c_void_p)
cache_is_mapped = _function("attnd_cache_is_mapped", c_bool, c_void_p, c_uint64)
cache_device = _function("attnd_cache_device", c_int, c_void_p, c_uint64)
decode_plan_create = _function(
    "attnd_decode_plan_create", c_int, c_void_p, c_uint64, c_int64, c_int64, c_void_p
)
decode_plan_bind = _function(
    "attnd_decode_plan_bind", c_int, c_void_p, c_void_p, c_uint64, c_void_p
)
decode_plan_free = _function("attnd_decode_plan_free", None, c_void_p)
cache_get_stats = _request("attnd_cache_get_stats", c_uint64, c_void_p)
cache_forget = _request("attnd_cache_forget", c_uint64, c_char_p)
cache_drop = _request("attnd_cache_drop", c_uint64)
cache_list_sequences = _request("attnd_cache_list_sequences", c_uint64, c_void_p)
cache_save = _request("attnd_cache_save", c_uint64)
sequence_open = _request("attnd_sequence_open", c_uint64, c_void_p, c_void_p, c_void_p)
sequence_fork = _request("attnd_sequence_fork", c_uint64, c_void_p, c_void_p, c_void_p)
sequence_resume = _request("attnd_sequence_resume", c_uint64, c_char_p, c_bool, c_void_p, c_void_p)
sequence_length = _request("attnd_sequence_length", c_uint64, c_void_p)
sequence_get_info = _request("attnd_sequence_get_info", c_uint64, c_void_p)
sequence_get_tokens = _request("attnd_sequence_get_tokens", c_uint64, c_void_p, c_void_p)
sequence_extend = _request("attnd_sequence_extend", c_uint64, c_int64, c_void_p, c_size_t)
sequence_truncate = _request("attnd_sequence_truncate", c_uint64, c_int64, c_bool)
sequence_reorder = _request("attnd_sequence_reorder", c_void_p, c_void_p, c_size_t)
sequence_reserve = _request("attnd_sequence_reserve", c_uint64, c_int64)
sequence_offload = _request("attnd_sequence_offload", c_uint64)
sequence_read = _request(
    "attnd_sequence_read", c_uint64, c_int64, c_int64, c_int64, c_void_p, c_void_p, c_void_p
)
sequence_save = _request("attnd_sequence_save", c_uint64)
sequence_detach = _request("attnd_sequence_detach", c_uint64)
sequence_close = _request("attnd_sequence_close", c_uint64)
step_begin = _request(
    "attnd_step_begin", c_uint64, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p
)
step_commit = _request("attnd_step_commit", c_uint64)
step_commit_paths = _request("attnd_step_commit_paths", c_uint64, c_void_p)
step_abort = _request("attnd_step_abort", c_uint64)


def last_error() -> Error:
    error = _last_error().contents
    message = error.message.decode(errors="replace")
    kind = BY_CODE.get(error.code, Error)
    if kind is OutOfPages:
        return OutOfPages(message, error.pages_needed, error.pages_free, error.retryable)
    if kind is Unavailable:
        return Unavailable(message, error.retryable)
    return kind(message)


class Handle(c_void_p):
    """An attnd_client."""

    reconnect_timeout = 0.0


def run(request: Callable[..., int], client: Handle, *arguments: object) -> None:
    """`run_once`, and again while that is safe and the client waits for its daemon to return."""
    if client.reconnect_timeout:
        retry(client.reconnect_timeout, lambda: run_once(request, client, *arguments))
    else:
        run_once(request, client, *arguments)


def retry(seconds: float, attempt: Callable[[], Result]) -> Result:
    """Retries a `retryable` error with backoff, for `seconds` after the first failure."""
    deadline, pause = None, _FIRST_PAUSE_SECONDS
    while True:
        try:
            return attempt()
        except Unavailable as error:
            deadline = deadline or time.monotonic() + seconds
            left = deadline - time.monotonic()
            if not error.retryable or left <= 0:
                raise
        time.sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def run_once(request: Callable[..., int], *arguments: object) -> None:
    """Makes a request and waits for it. An exception meanwhile, such as Ctrl-C, abandons it."""
    call = c_void_p()
    try:
        code = request(*arguments, ctypes.byref(call)) or _wait(call, _WAIT_MS)
        while code == PENDING:
            code = _wait(call, _WAIT_MS)
        if code:
            raise last_error()
    finally:
        _call_free(call)


def post(request: Callable[..., int], *arguments: object) -> None:
    """Makes a request without waiting and without raising, as a finaliser must."""
    call = c_void_p()
    request(*arguments, ctypes.byref(call))
    _call_free(call)


class Finalised:
    """Calls its `_finaliser` when collected, without a Python frame of its own.

    A Ctrl-C that lands in a finaliser's Python code is printed and lost. So an object that is
    collected at every step either has a C callable as its finaliser, or has cancelled it by then.
    """

    _finaliser: Callable[[], object] = tuple  # a C callable that does nothing
    __del__ = property(operator.attrgetter("_finaliser"))

    def _cancel_finaliser(self) -> None:
        self._finaliser = tuple
