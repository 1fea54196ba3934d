"""What holds for every command: help, exit codes, pipes and encodings. Also `info`."""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint, version
from pathlib import Path

import pytest

import stridewise as sw
from stridewise.cli import app, main

COMMANDS = [module.__name__.rpartition(".")[2] for module in app.COMMANDS]


def process(*words, stdout=subprocess.PIPE, **environment):
    command = [sys.executable, "-m", "stridewise", *words]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, env=os.environ | environment)


def test_the_module_and_the_script_are_the_same_command():
    assert process("--version").stdout.decode().split() == ["stridewise", sw.__version__]
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert EntryPoint("stridewise", project["scripts"]["stridewise"], "console_scripts").load() is main


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(cli, name):
    assert name in cli.text("--help")
    assert "--json" in cli.text(name, "--help")


def test_usage_mistakes(cli):
    code, out, err = cli()
    assert (code, out) == (2, "") and "explain" in err
    assert "invalid choice: 'sumary'" in cli.refusal("sumary")
    assert "see 'stridewise info --help'" in cli.refusal("info", "--jsn")


def test_a_traceback_on_request(cli, monkeypatch):
    assert "absent: No such file" in cli.refusal("summary", "absent")
    monkeypatch.setenv("STRIDEWISE_TRACEBACK", "1")
    with pytest.raises(FileNotFoundError):
        cli("summary", "absent")


def test_a_closed_pipe_is_silent():
    reader, writer = os.pipe()
    os.close(reader)
    result = process("info", stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_closed_output(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None)
        assert main(["info"]) == 2
    assert "output is closed" in cli.capture.readouterr().err


def test_an_interrupt_is_silent(cli, monkeypatch):
    def interrupt(options):
        raise KeyboardInterrupt

    monkeypatch.setattr(app.info, "execute", interrupt)
    assert cli("info") == (130, "", "")


def test_an_ascii_terminal_gets_escapes(cli):
    g = sw.Graph()
    sw.relu(g.placeholder("é画", (1,)))
    g.save("m")
    result = process("summary", "m", PYTHONIOENCODING="ascii")
    assert result.returncode == 0 and rb"\xe9\u753b" in result.stdout


def test_info(cli):
    with sw.config(threads=3):
        facts, text = cli.json("info"), cli.text("info")
    assert facts["threads"] == 3 and facts["l2_cache_kib"] >= facts["l1_cache_kib"] > 0
    assert facts["instruction_set"] in facts["available_instruction_sets"] and facts["instruction_set"] in text
    assert facts["extras"]["hypothesis"] == version("hypothesis") and version("hypothesis") in text
