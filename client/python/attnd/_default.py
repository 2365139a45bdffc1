"""Which daemon is meant when none is named.

That of `set_default_client`, else the one at $ATTND_ADDRESS, else a private one.
"""

import os
import threading

from attnd._client import Client
from attnd._daemon import PrivateDaemon
from attnd._errors import InvalidArgument, PermissionDenied, Unavailable

_lock = threading.RLock()
_chosen: Client | None = None
_chosen_by = 0  # the process that called set_default_client
_automatic: Client | None = None
_private: PrivateDaemon | None = None


def connect(address: str | None = None, *, timeout: float | None = None) -> Client:
    """A new client of the daemon at "unix:PATH" or "tcp:HOST:PORT", or else of the default one.

    `timeout` is in seconds, for each request.
    """
    if address is None:
        address = _chosen.address if _chosen else os.environ.get("ATTND_ADDRESS") or None
    return _connect_privately(timeout) if address is None else Client(address, timeout=timeout)


def default_client() -> Client:
    """The client that the stateless calls use. It is connected when first needed."""
    global _automatic
    with _lock:
        if _chosen and _chosen_by == os.getpid():
            return _chosen
        if not (_automatic and _automatic._connection.alive):
            _automatic = connect(timeout=_chosen.timeout if _chosen else None)
        return _automatic


def set_default_client(client: Client | None) -> None:
    """Chooses the default client, or with None goes back to the usual rule.

    A forked child gets a connection of its own to the same daemon.
    """
    global _chosen, _chosen_by, _automatic
    if client is not None and not isinstance(client, Client):
        raise InvalidArgument(f"the default client must be an attnd.Client, not {client!r}")
    with _lock:
        _chosen, _chosen_by, _automatic = client, os.getpid(), None


def _connect_privately(timeout: float | None) -> Client:
    global _private
    spawn = os.environ.get("ATTND_SPAWN") or "auto"
    if spawn == "never":
        raise Unavailable(
            "ATTND_ADDRESS is not set, and ATTND_SPAWN=never forbids a private daemon"
        )
    if spawn != "auto":
        raise InvalidArgument(f"ATTND_SPAWN is {spawn!r}; it must be auto or never")
    with _lock:
        if _private:
            try:
                return Client(_private.address, timeout=timeout)
            except Unavailable:  # it was killed, or was our parent's and has ended with that
                _private.stop()
            except PermissionDenied:  # another user has taken its name: the next call starts anew
                _private = None
                raise
        _private = PrivateDaemon()
        return Client(_private.address, timeout=timeout)


def _renew_lock() -> None:
    """A thread that held the lock at a fork does not exist in the child."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
