"""Real daemons for the tests."""

import os
import signal
import subprocess
import time

from attnd._library import NATIVE

# Point this at a sanitizer build to run the Python tests against that.
ATTND = os.environ.get("ATTND_TEST_DAEMON", str(NATIVE / "attnd"))


class Daemon:
    """`attnd serve` on a Unix socket in `folder` and on a loopback port."""

    def __init__(self, folder, *options):
        self.path = folder / "attnd.sock"
        listen = ["--listen", f"unix:{self.path}", "--listen", "tcp:127.0.0.1:0"]
        self.process = subprocess.Popen(
            [ATTND, "serve", "--lifeline", *listen, *options],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.unix, self.tcp = (self.process.stdout.readline().split()[-1] for _ in range(2))
        self.killed = False

    def kill(self):
        self.killed = True
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGCONT)
        self.process.communicate(timeout=30)
        assert self.killed or self.process.returncode == 0


def eventually(condition, seconds=20):
    """Waits for something that another process is about to do."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
