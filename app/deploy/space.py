"""The Space's entry point. `deploy` copies it to the Space's root, beside our packages."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

from app.cli import limit_openmp_spinning, main

limit_openmp_spinning()  # before `spaces`, which loads torch
if find_spec("spaces"):
    import spaces  # it patches torch, so it must be imported first

    @spaces.GPU
    def satisfy_zerogpu() -> None:
        """Satisfy ZeroGPU, which refuses to start a Space that has no GPU function.

        Nothing calls it: the models run on the CPU, so visitors spend none of their GPU quota.
        """


if __name__ == "__main__":
    root = Path(__file__).parent
    os.chdir(root)  # the paths in demo-flags.json are relative to it
    argv = sorted(str(config.parent) for config in root.glob("models/*/config.json"))
    argv += json.loads((root / "demo-flags.json").read_bytes())
    host = os.environ.get("GRADIO_SERVER_NAME", "0.0.0.0")
    main(["demo", *argv, "--host", host, "--port", os.environ.get("GRADIO_SERVER_PORT", "7860")])
