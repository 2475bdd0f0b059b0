"""What type checkers make of typed_program.py, with gpool installed from its wheel."""

import json
import re
import shutil
from pathlib import Path

import pytest

from .environments import Environment, dependency_group

PROGRAM = Path(__file__).with_name("typed_program.py")
MISTAKES = {
    (PROGRAM.name, number)
    for number, line in enumerate(PROGRAM.read_text().splitlines(), 1)
    if line.endswith("# flagged")
}


def with_the_program(folder, *requirements):
    environment = Environment(folder)
    environment.install(*requirements)
    shutil.copy(PROGRAM, environment.folder)
    return environment


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    return with_the_program(tmp_path_factory.mktemp("typing"), wheel)


def flagged_by_mypy(output):
    return {(file, int(line)) for file, line in re.findall(r"(?m)^(.+?):(\d+): error", output)}


def test_mypy(environment):
    mypy = ["mypy", "--strict", "--python-executable", environment.python]
    output = environment.tool(*mypy, PROGRAM.name, check=False)
    assert flagged_by_mypy(output) == MISTAKES, output


def test_pyright(environment):
    pyright = ["pyright", "--outputjson", "--pythonpath", environment.python]
    output = environment.tool(*pyright, PROGRAM.name, check=False)
    flagged = {
        (Path(each["file"]).name, each["range"]["start"]["line"] + 1)
        for each in json.loads(output)["generalDiagnostics"]
    }
    assert flagged == MISTAKES, output


def test_mypy_with_the_stubs_of_trio_typing(wheel, tmp_path):
    environment = with_the_program(tmp_path, wheel, *dependency_group("trio-typing"))
    assert list(tmp_path.glob("venv/lib/*/site-packages/trio-stubs"))
    output = environment.run("-m", "mypy", "--strict", PROGRAM.name, check=False)
    assert flagged_by_mypy(output) == MISTAKES, output
