"""Clean virtual environments, from which the checkout cannot be seen."""

import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]

_LEAKS = {"GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE", "MYPYPATH", "PYTHONPATH", "VIRTUAL_ENV"}


def run(*command, cwd, check=True):
    env = {name: value for name, value in os.environ.items() if name not in _LEAKS}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def dependency_group(name):
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"][name]


class Environment:
    """An empty environment, and a folder beside it for a user's files."""

    def __init__(self, parent):
        venv.create(parent / "venv", symlinks=True)
        self.python = parent / "venv" / "bin" / "python"
        self.folder = parent / "project"
        self.folder.mkdir()

    def run(self, *args, check=True):
        return run(self.python, *args, cwd=self.folder, check=check)

    def tool(self, *args, check=True):
        """Run one of the development tools, which need not be installed in here."""
        return run(sys.executable, "-m", *args, cwd=self.folder, check=check)

    def pip(self, *args):
        return self.tool("pip", "--python", self.python, "--disable-pip-version-check", *args)

    def install(self, *requirements):
        self.pip("install", "--no-compile", *requirements)
