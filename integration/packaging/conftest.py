"""Checks of the package as a user gets it. They install from the package index."""

import shutil
import subprocess

import pytest

from .environments import ROOT, Environment, run


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository of the checkout as it is now, with any uncommitted work."""
    folder = tmp_path_factory.mktemp("repository")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=check", "-c", "user.email=check@example.com"]
    git += ["-c", "commit.gpgsign=false", "-c", "core.hooksPath=/dev/null"]
    for command in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def wheel(repository, tmp_path_factory):
    builder = Environment(tmp_path_factory.mktemp("builder"))
    builder.pip("wheel", "--no-deps", "--wheel-dir", builder.folder, repository)
    [built] = builder.folder.glob("gpool-*.whl")
    return built
