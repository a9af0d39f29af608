"""`python -m randombody` is the `randombody` command, in a form that `accelerate launch` takes."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # `python -m` searches the current directory first, where a user's app.py would hide our `app`.
    if Path.cwd() != Path(__file__).resolve().parents[1]:
        sys.path[:] = [directory for directory in sys.path if Path(directory) != Path.cwd()]

    from app.cli import main

    main()
