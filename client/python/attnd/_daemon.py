"""A private daemon, for a process that is given no address."""

import atexit
import os
import secrets
import subprocess

from attnd._errors import Unavailable
from attnd._library import NATIVE

_STOP_SECONDS = 10


class PrivateDaemon:
    """It ends with this process, however that ends: it stops when a pipe from us closes."""

    def __init__(self) -> None:
        # An abstract socket leaves no file behind. The daemon admits only our own user.
        self.address = f"unix:@attnd-{os.getpid()}-{secrets.token_hex(8)}"
        self._owner = os.getpid()
        try:
            self._process = subprocess.Popen(
                [NATIVE / "attnd", "serve", "--lifeline", "--listen", self.address],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=_environment(),
                start_new_session=True,  # Ctrl-C in a terminal is for the worker alone
            )
        except OSError as error:
            raise Unavailable(f"cannot start a private daemon: {error}") from error
        atexit.register(self.stop)
        os.register_at_fork(after_in_child=self._let_go)

        assert self._process.stdout
        with self._process.stdout as announcements:
            if not announcements.readline():
                self.stop()
                raise Unavailable(
                    f"the private daemon exited with status {self._process.returncode} as it "
                    "started; it gave the reason on standard error"
                )

    def stop(self) -> None:
        self._let_go()
        if os.getpid() != self._owner:
            return
        self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _let_go(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()


def _environment() -> dict[str, str]:
    """Shares the machine among the workers that torchrun starts on it. The user's settings win."""
    workers = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = 1 / int(workers) if workers.isdecimal() and int(workers) > 0 else 1
    defaults = {
        "ATTND_THREADS": f"{100 * share}%",
        "ATTND_KV_MEMORY": f"{50 * share}%",
        "ATTND_LOG_LEVEL": "warning",
    }
    return {**os.environ, **{name: os.environ.get(name) or defaults[name] for name in defaults}}
