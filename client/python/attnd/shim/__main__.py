"""`python -m attnd.shim COMMAND` runs a command with the shim in each of its Python processes."""

import argparse
import json
import os
import shutil
import signal
import sys
import sysconfig
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m attnd.shim",
        description="Runs a command with attnd.shim installed in each of its Python processes.",
        allow_abbrev=False,
    )
    parser.add_argument("--sdpa", action="store_true", help="also take over PyTorch's attention")
    parser.add_argument("--replace", action="store_true", help="shadow a real flash-attn")
    parser.add_argument(
        "--no-flash-attn", dest="flash_attn", action="store_false", help="provide no flash_attn"
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="a program or a .py file, and its arguments"
    )
    options = vars(parser.parse_args())
    command = options.pop("command")
    if command[:1] == ["--"]:
        del command[0]
    if not command:
        parser.error("a command is required")
    if command[0].endswith(".py"):
        command.insert(0, sys.executable)
    # This Python's own scripts come first, also if its virtual environment is not activated.
    program = shutil.which(command[0], path=sysconfig.get_path("scripts")) or command[0]

    folders = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    os.environ["_ATTND_SHIM"] = json.dumps(options)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that
    try:
        os.execvp(program, [program, *command[1:]])
    except OSError as error:
        parser.exit(127, f"{parser.prog}: cannot run {command[0]}: {error.strerror}\n")


if __name__ == "__main__":
    main()
