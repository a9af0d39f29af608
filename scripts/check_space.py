"""Stage a Space, install its requirements as the Hub's builder does, and request one story.

The Space runs an older Python and torch than the test suite, so only this check covers them.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

from gradio_client import Client
from platformdirs import user_cache_path

from app.deploy import staging

HOST = "127.0.0.1"
STARTUP_TIMEOUT_SECONDS = 300
VENV_DIRECTORY = user_cache_path("randombody") / "space-venv"
# The Hub's builder passes these to pip, in the same call as requirements.txt.
BUILDER_REQUIREMENTS = (
    f"torch<={staging.TORCH_VERSION}",
    f"gradio[oauth,mcp]=={metadata.version('gradio')}",
    "uvicorn>=0.14.0",
    "websockets>=10.4",
    "spaces",
)


def install_requirements(base_python: str, requirements_file: Path, venv_directory: Path) -> Path:
    """Install the Space's packages in `venv_directory`, and return its interpreter.

    The environment is reused only if `base_python` and all requirements are unchanged, so that a
    previously installed package cannot mask a missing requirement.
    """
    version = subprocess.check_output([base_python, "--version"], text=True).split()[1]
    expected_version = staging.PYTHON_VERSION.rpartition(".")[0]
    if not version.startswith(f"{expected_version}."):
        sys.exit(f"{base_python} is Python {version}; expected {expected_version}.")

    python = venv_directory / "bin/python"
    stamp_file = venv_directory / "installed-requirements.txt"
    cache_key = "\n".join([version, *BUILDER_REQUIREMENTS, requirements_file.read_text("utf-8")])
    if not (python.exists() and stamp_file.exists() and stamp_file.read_text("utf-8") == cache_key):
        subprocess.run([base_python, "-m", "venv", "--clear", venv_directory], check=True)
        pip_arguments = ["--no-compile", "-r", str(requirements_file), *BUILDER_REQUIREMENTS]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *pip_arguments], check=True)
        stamp_file.write_text(cache_key, "utf-8")
    return python


def wait_for_server(server: subprocess.Popen[bytes], log_file: Path) -> None:
    """Block until `server` writes its URL to `log_file`. Exit if it terminates or times out."""
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while f"http://{HOST}:" not in log_file.read_text("utf-8"):
        if server.poll() is not None:
            sys.exit(f"The Space exited with status {server.returncode} during startup.")
        if time.monotonic() > deadline:
            sys.exit(f"The Space did not start within {STARTUP_TIMEOUT_SECONDS} seconds.")
        time.sleep(0.2)


def request_story(python: Path, space_directory: Path) -> str:
    """Start the Space on a free loopback port, and return the response of `/generate`."""
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
    environment = os.environ | {"GRADIO_SERVER_NAME": HOST, "GRADIO_SERVER_PORT": str(port)}
    environment.pop("PYTHONPATH", None)  # only the staged source may be importable
    log_file = space_directory / "stdout.log"
    command = [str(python), staging.ENTRY_POINT.name]
    with (
        log_file.open("wb") as stdout,
        subprocess.Popen(command, cwd=space_directory, env=environment, stdout=stdout) as server,
    ):
        try:
            wait_for_server(server, log_file)
            client = Client(f"http://{HOST}:{port}", verbose=False, analytics_enabled=False)
            return client.predict("stories-random", "One day", 60, seed=0, api_name="/generate")
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter of the Space's Python minor version")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        space_directory = Path(temporary_directory, "space")
        staging.stage("example/demo", staging.UserContent(), space_directory)
        requirements_file = space_directory / "requirements.txt"
        python = install_requirements(arguments.python, requirements_file, VENV_DIRECTORY)
        story = request_story(python, space_directory)
    if not story.strip():
        sys.exit(f"/generate returned {story!r}; expected a non-empty story.")
    print(story)


if __name__ == "__main__":
    main()
