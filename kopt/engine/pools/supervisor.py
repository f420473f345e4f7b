"""Runs a command, then kills its process group. Started as a script, as the leader of that group.

Its first argument is a socket to kopt. The command's exit code goes back through it, and when kopt's end closes,
even by `kill -9`, the group dies at once.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence


def supervised(command: Sequence[str], line: int) -> list[str]:
    """Start this in a new session, and pass it the descriptor `line`."""
    return [sys.executable, "-I", "-S", __file__, str(line), *command]


def main() -> None:
    line = int(sys.argv[1])

    def die_with_kopt() -> None:
        try:
            os.read(line, 1)
        finally:
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=die_with_kopt, daemon=True).start()
    try:
        try:
            code = subprocess.call(sys.argv[2:])
        except OSError as error:
            print(error, file=sys.stderr, flush=True)
            code = 127
        os.write(line, str(code).encode())
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
