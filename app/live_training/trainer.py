"""Run `train-synthetic` in a subprocess that cannot outlive the server.

Usage: python -m app.live_training.trainer TEMP_DIR FLAG...
"""

import os
import shutil
import sys
import threading

# The command would import torch and NumPy later. On Windows, loading their DLLs can deadlock
# with a thread that is already blocked on stdin.
import randombody.training  # noqa: F401
from app.cli import main


def exit_with_server(temp_dir: str) -> None:
    """Block until stdin closes, as it does even if the server is killed; then clean up and exit."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(temp_dir, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    temp_dir, *flags = sys.argv[1:]
    threading.Thread(target=exit_with_server, args=[temp_dir], daemon=True).start()
    main(["train-synthetic", *flags])
