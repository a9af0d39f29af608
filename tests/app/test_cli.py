import io
import json
import socket
import subprocess
import sys
from contextlib import redirect_stdout

import pytest

import randombody
from app.cli import main
from app.commands import COMMANDS


@pytest.mark.slow
def test_help_skips_heavy_imports():
    code = "import sys, app.cli, randombody; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "gradio", "datasets", "accelerate"} & set(loaded)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_for_each_command(cli, command):
    status, stdout, _ = cli(command, "--help")
    assert (status, stdout.split()[:3]) == (0, ["usage:", "randombody", command])


@pytest.mark.slow
def test_generate_utf8_output_in_any_locale(story_run):
    prompt = "Zoë and a 猫"
    expected = "".join(randombody.load(story_run.directory).stream(prompt, seed=3, max_tokens=30))
    argv = ["generate", str(story_run.directory), "--prompt", prompt, "--seed=3", "--max-tokens=30"]
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii", newline="")) as stdout:
        main(argv)
    stdout.flush()
    assert stdout.buffer.getvalue().decode() == f"{prompt}{expected}\n"


def test_generate_long_prompt_warns_once(cli, story_run):
    argv = ["generate", story_run.directory, "--prompt", "cat " * 100, "--max-tokens", 1]
    warning = cli(*argv)[2]
    assert warning.count("\n") == 1 and "the last 32" in warning
    status, stdout, stderr = cli(*argv, "--count", 3)
    assert (status, stdout.count("\n---\n"), stderr) == (0, 2, warning)


@pytest.mark.slow
def test_evaluate_labels_recorded_metrics(cli, story_run):
    assert "recorded" in cli("evaluate", story_run.directory)[1]
    recorded = json.loads(cli("evaluate", story_run.directory, "--json")[1])
    assert recorded == story_run.record.validation | {"recorded": True}
    measured = json.loads(cli("evaluate", story_run.directory, "--data", "sample", "--json")[1])
    assert (measured["documents"], measured["recorded"]) == (60, False)


def test_solve_and_evaluate_from_file(cli, tmp_path):
    path = tmp_path / "sums.txt"
    path.write_bytes('1,234 + 56 =\r\n\r\n"9,999+1"\r\n'.encode("utf-16"))
    assert cli("solve", "addition-random", "--file", path) == (0, "1290\n10000\n", "")
    assert cli("solve", "addition-random", "1234", "+", "987") == (0, "2221\n", "")
    metrics = json.loads(cli("evaluate", "addition-random", "--data", path, "--json")[1])
    assert (metrics["exact_match"], metrics["examples"]) == (1, 2)

    path.write_text("1+1\n\n1+x\n")
    status, stdout, stderr = cli("solve", "addition-random", "--file", path)
    assert (status, stdout) == (2, "")
    assert "line 3: Type a sum of two whole numbers from 0 to 9,999,999,999" in stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: COMMAND"),
        ("generate nonesuch", "neither a run directory nor a shipped model"),
        ("generate stories-random --temperature -1", "temperature must be at least 0"),
        ("evaluate stories-random --min-p 0.1", "--min-p applies only with --consistency"),
        ("generate addition-random", "Use `randombody solve`"),
        ("solve stories-random 1+1", "Use `randombody generate`"),
        ("solve addition-random", "Give a problem or --file"),
        ("solve addition-random --file nowhere.txt", "No such file: nowhere.txt"),
        ("evaluate stories-random --data nowhere.txt", "No such file or directory: nowhere.txt"),
        ("train-lm --steps many", "invalid int value"),
        ("train-lm --steps 0", "--steps should be greater than or equal to 1"),
        ("train-lm --minutes nan", "--minutes should be"),
        ("train-lm --data data/nowhere.txt", "No such file or directory"),
        ("train-lm --resume", "not a run directory"),
        ("train-synthetic", "Name a task"),
        ("train-synthetic --task dyck --width 30 --heads 4", "multiple of --heads"),
        ("train-synthetic --task dyck --wiring plain", "not a transformer"),
        ("train-synthetic --task dyck --architecture universal-sparse --body trained", "frozen"),
        ("train-synthetic --task dyck --architecture universal-sparse --layers 40", "GB of memory"),
        ("universal --heads 8 --layers 12", "width 903,170,265,664 needs at least"),
        ("universal --body random --heads 4 --layers 7", "GB of memory"),
        ("universal --heads 1000 --layers 64", "width 1.2e193 needs"),
        ("universal --embedding-width 5", "has width 64, and no other"),
        ("universal --target stories-random", "A target has attention alone"),
        ("reproduce nonesuch", "Choose from tasks, ablation"),
        ("export stories-random", "--out is required"),
        ("export addition-random --out here", "only story models"),
        ("deploy no-owner --dry-run here", "OWNER/NAME"),
        ("deploy a/b nonesuch --dry-run here", "neither a run directory"),
    ],
)
@pytest.mark.slow
def test_invalid_input_exit_status_and_message(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, stdout, stderr = cli(*arguments.split())
    if (
        arguments.startswith("train") and "memory" in message
    ):  # which is checked on the device that the first line names
        stderr = stderr.partition("\n")[2]
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_demo_rejects_used_port(cli):
    with socket.create_server(("127.0.0.1", 0)) as bound_socket:
        status, _, stderr = cli("demo", "--port", bound_socket.getsockname()[1])
    assert status == 2
    assert "already in use" in stderr


@pytest.mark.slow
def test_repeated_flags_and_resume(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = "train-synthetic --task needle --architecture lstm --set markers=3 --set values=9"
    arguments += " --width 8 --steps 2 --threads 1"
    assert cli(*arguments.split())[0] == 0
    run = randombody.load("runs/needle-lstm-trained").run
    assert run.record.data["sizes"] == {"markers": 3, "values": 9}
    assert "already finished" in cli(*arguments.split(), "--resume")[2]
