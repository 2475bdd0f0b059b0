"""Each way of installing gives a package that runs the tour and carries its types."""

import shutil
import zipfile

import pytest

from .environments import ROOT, Environment


@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_the_tour_runs_and_type_checks(source, wheel, repository, tmp_path):
    environment = Environment(tmp_path)
    environment.install(wheel if source == "wheel" else f"git+{repository.as_uri()}")
    shutil.copy(ROOT / "docs" / "examples" / "tour.py", environment.folder)

    assert environment.run("-c", "import gpool; print(gpool.__file__)").startswith(str(tmp_path))
    assert "no change lost or repeated" in environment.run("-W", "error", "tour.py")
    mypy = ["mypy", "--strict", "--python-executable", environment.python]
    assert environment.tool(*mypy, "tour.py").startswith("Success")


def test_the_wheel_holds_the_package_its_licence_and_nothing_else(wheel, repository):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    metadata = {name for name in names if ".dist-info/" in name}
    source = repository / "src"
    assert names - metadata == {str(p.relative_to(source)) for p in source.rglob("*.*")}
    assert "gpool/py.typed" in names
    assert any(name.endswith("/LICENSE") for name in metadata)
