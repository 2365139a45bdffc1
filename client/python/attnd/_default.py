"""Connecting, and where calls go when no client is given.

The default daemon is that of `set_default_client`, else the one at $ATTND_ADDRESS, else a private
one. Each device whose caches need one gets its own private daemon, unless $ATTND_DEVICE says where
a single one serves. Stateless calls need no private daemon, and run in this process.
"""

import contextlib
import os
import threading
import warnings

import torch

from attnd._client import Client
from attnd._connection import Credentials, check_reconnect_timeout
from attnd._cuda import HOST, index_of, worker_gpu
from attnd._errors import Error, InvalidArgument, PermissionDenied, Unavailable
from attnd._local_gpu import open_gpu
from attnd._private_daemon import PrivateDaemon
from attnd._report import is_wanted_at_once
from attnd._transport import Transport, choose_transport

# For a private daemon: the environment's token is for a shared one, and may not be readable here.
_NO_TOKEN = Credentials(token="")

_lock = threading.RLock()
_user_default: Client | None = None
_user_default_pid = 0  # the process that called set_default_client
# These are keyed by a GPU's index, or HOST.
local_transports: dict[int, Transport | None] = {}  # None for a GPU that this process cannot use
_automatic: dict[int, Client] = {}
_private: dict[int, PrivateDaemon] = {}


def connect(
    address: str | None = None,
    *,
    timeout: float | None = None,
    reconnect_timeout: float | None = None,
    token: str | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
    trusted_network: bool = False,
    device: torch.device | str | None = None,
) -> Client:
    """A new client of the daemon at "unix:PATH", "tcp:HOST:PORT" or "tls:HOST:PORT".

    Without an address it connects to the default daemon, with the default client's credentials.

    `timeout` is in seconds, for each request. `device` matters only if the daemon is a private one,
    and is where that serves: by default on the worker's GPU once it has used CUDA, else on the CPU.

    A request connects again if the daemon has hung up. While the daemon is away, connecting and the
    requests that are safe to repeat wait up to `reconnect_timeout` seconds for it, by default
    $ATTND_RECONNECT_TIMEOUT or 0. No one waits for a private daemon.

    `token` names the tenant, and defaults to $ATTND_TOKEN or the contents of $ATTND_TOKEN_FILE. It
    goes to a "tcp:" address beyond loopback only with `trusted_network`. `tls_ca` is a PEM file of
    the certificate authorities to trust, by default $ATTND_TLS_CA or else the system's.
    """
    credentials = Credentials(token, tls_ca, trusted_network)
    if address is None and _user_default:
        credentials = credentials.with_defaults(_user_default._credentials)
        if reconnect_timeout is None:
            reconnect_timeout = _user_default.reconnect_timeout
    address = _named_address() if address is None else address
    if address is not None:
        wait = _reconnect_timeout() if reconnect_timeout is None else reconnect_timeout
        return Client(address, timeout=timeout, credentials=credentials, reconnect_timeout=wait)
    if reconnect_timeout is not None:
        check_reconnect_timeout(reconnect_timeout)
    return _connect_privately(worker_gpu() if device is None else index_of(device), timeout)


def default_client(device: torch.device | str | None = None) -> Client:
    """The process's client of the default daemon. `device` defaults as for `connect`."""
    return client_for(worker_gpu() if device is None else index_of(device))


def client_for(gpu: int) -> Client:
    """The default client for tensors on this GPU, or on HOST. It is connected when first needed."""
    with _lock:
        if _user_default and _user_default_pid == os.getpid():
            return _user_default
        client = _automatic.get(gpu)
        if not (client and client._connection.alive):
            client = _automatic[gpu] = _connect_automatically(gpu)
        return client


def default_transport(gpu: int) -> Transport:
    """For a stateless call whose tensors are on this GPU, or on HOST."""
    local = local_transports.get(gpu) or _local_transport(gpu)
    return local or choose_transport(client_for(gpu)._connection, gpu)


def _local_transport(gpu: int) -> Transport | None:
    """None if the kernels are to run in a daemon."""
    with _lock:
        if gpu not in local_transports and _runs_locally(gpu):
            local_transports[gpu] = Transport(None, gpu) if gpu == HOST else open_gpu(gpu)
        return local_transports.get(gpu)


def _runs_locally(gpu: int) -> bool:
    """$ATTND_DEVICE may name another device than the tensors', which takes a private daemon."""
    if _named_address():
        return False
    _check_spawning_allowed()
    own = "cpu" if gpu == HOST else f"cuda:{gpu}"
    chosen = os.environ.get("ATTND_DEVICE") or own
    return ("cuda:0" if chosen == "cuda" else chosen) == own


def lacks_kernels(gpu: int) -> bool:
    """Whether calls on this GPU should run in this process, and cannot."""
    return not local_transports.get(gpu) and _runs_locally(gpu) and not _local_transport(gpu)


def is_capturable(gpu: int) -> bool:
    """Whether stateless calls on this GPU are only enqueued, as a CUDA graph needs."""
    with contextlib.suppress(Error):  # the call itself will raise it
        return not is_wanted_at_once() and _local_transport(gpu) is not None
    return False


# torch.compiler.assume_constant_result, without its slow import of dynamo.
is_capturable._dynamo_marked_constant = True  # type: ignore[attr-defined]


def set_default_client(client: Client | None) -> None:
    """Chooses the default client, or with None goes back to the usual rule.

    A forked child gets a connection of its own to the same daemon.
    """
    global _user_default, _user_default_pid
    if client is not None and not isinstance(client, Client):
        raise InvalidArgument(f"the default client must be an attnd.Client, not {client!r}")
    with _lock:
        _user_default, _user_default_pid = client, os.getpid()
        _automatic.clear()
        local_transports.clear()


def _named_address() -> str | None:
    return _user_default.address if _user_default else os.environ.get("ATTND_ADDRESS") or None


def _reconnect_timeout() -> float:
    text = os.environ.get("ATTND_RECONNECT_TIMEOUT") or "0"
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise InvalidArgument(f"ATTND_RECONNECT_TIMEOUT is {text!r}; it must be 0 or more seconds")


def _connect_automatically(gpu: int) -> Client:
    address = _named_address()
    if gpu != HOST and (address or os.environ.get("ATTND_DEVICE")):
        return client_for(HOST)  # one daemon serves all, so one client will do
    timeout = _user_default.timeout if _user_default else None
    return connect(timeout=timeout) if address else _connect_privately(gpu, timeout)


def _check_spawning_allowed() -> None:
    spawn = os.environ.get("ATTND_SPAWN") or "auto"
    if spawn == "never":
        raise Unavailable(
            "ATTND_ADDRESS is not set, and ATTND_SPAWN=never forbids working without it"
        )
    if spawn != "auto":
        raise InvalidArgument(f"ATTND_SPAWN is {spawn!r}; it must be auto or never")


def _connect_privately(gpu: int, timeout: float | None) -> Client:
    _check_spawning_allowed()
    if os.environ.get("ATTND_DEVICE"):
        return _connect_to_private_daemon(HOST, timeout)

    if gpu != HOST:
        try:
            return _connect_to_private_daemon(gpu, timeout)
        except Unavailable as error:
            message = f"attnd serves cuda:{gpu} from the CPU, which is slow, because {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return _connect_to_private_daemon(HOST, timeout)
    client = _connect_to_private_daemon(HOST, timeout)
    client._connection.advice = '; connect with attnd.connect(device="cuda")'
    return client


def _connect_to_private_daemon(gpu: int, timeout: float | None) -> Client:
    """Connects to that device's private daemon, starting it if need be."""
    with _lock:
        if daemon := _private.get(gpu):
            try:
                return Client(daemon.address, timeout=timeout, credentials=_NO_TOKEN)
            except Unavailable:  # it was killed, or was the parent's and ended with it
                daemon.stop()
            except PermissionDenied:  # another user has taken its name: the next call starts anew
                del _private[gpu]
                raise
        daemon = _private[gpu] = PrivateDaemon(gpu)
        return Client(daemon.address, timeout=timeout, credentials=_NO_TOKEN)


def _renew_lock() -> None:
    """A thread that held the lock at a fork does not exist in the child."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
