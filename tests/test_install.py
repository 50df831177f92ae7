"""Each way of installing gives a compiled product that runs the demo, outside the checkout.

The builds are not isolated, as Cython's cache holds only for one installation of Cython. That the declared
build requirements suffice is shown by `make build`, which has nothing else.
"""

import importlib.metadata
import json
import os
import runpy
import shutil
import subprocess
import sys
import zipfile

import pytest
from packaging.version import Version
from setuptools import Distribution, Extension

from fabric_core.release import VERSION
from harness.ctl import ROOT, environment
from harness.mpi import Library
from harness.tools import need

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.xdist_group("late")]

PIP = (sys.executable, "-m", "pip")
# Under `make test` the builds find their work in the caches of Cython and ccache. Without, -O0 is quicker.
FLAGS = {} if "ccache" in os.environ.get("CC", "") else {"CFLAGS": "-O0 -g0"}


def run(*command, cwd, **env):
    env = environment(**FLAGS, PYTHONPATH="", **env)
    done = subprocess.run([str(word) for word in command], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A repository of the working tree, so that changes are tested before they are committed."""
    copy = tmp_path / "source"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    run("git", "init", cwd=copy)
    commit(copy)
    return copy


def commit(repository, **env):
    for words in ("add .", "-c user.name=test -c user.email=test@localhost commit --allow-empty -m Copy"):
        run("git", *words.split(), cwd=repository, **env)


def version_of(tree):
    """As pip would learn it, and as the code would."""
    said = run(sys.executable, "setup.py", "--version", cwd=tree, NODEFABRIC_METADATA_ONLY="1").split()[-1]
    assert runpy.run_path(str(tree / "fabric/fabric_core/_version.py"))["version"] == said
    return Version(said)


def archive_of(repository, folder):
    run("git", "archive", "-o", f"{folder}.tar", "HEAD", cwd=repository)
    folder.mkdir()
    run("tar", "xf", f"{folder}.tar", cwd=folder)
    return folder


def check_install(wheel, folder):
    scripts = folder / "venv/bin"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    run(*PIP, "--python", scripts / "python", "install", "--no-compile", wheel, cwd=folder)
    outside = {"cwd": folder, "PATH": f"{scripts}{os.pathsep}{os.defpath}"}
    demo = ("python", ROOT / "examples/sample_sort.py", 50_000)
    assert "result checked" in run("fabricctl", "run", "-n", 4, "--nodes", 2, *demo, **outside)
    status = run("fabricctl", "run", "--nodes", 1, "fabricctl", "status", "--json", **outside)
    assert json.loads(status)["compiled"]
    assert json.loads(status)["version"] == wheel.name.split("-")[1] != "0.2.0"
    assert f"FI_PROVIDER_PATH={folder}/venv/" in run("fabricctl", "env", **outside)
    need("micromamba")
    ring = Library("mpich").build(ROOT / "examples/ring.c")
    assert "rank 0 of 2 heard from 1" in run("fabricctl", "run", "-n", 2, "--nodes", 2, ring, **outside)


def test_wheel_built_from_the_sdist_runs_the_demo(source, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    check_install(*source.glob("dist/*.whl"), tmp_path)


@pytest.mark.long
def test_install_from_a_git_url_runs_the_demo(source, tmp_path):
    run(*PIP, "wheel", "--no-build-isolation", "--no-deps", f"git+file://{source}", cwd=tmp_path)
    check_install(*tmp_path.glob("*.whl"), tmp_path)


def test_the_version_rises_with_every_commit_in_a_clone_and_in_its_archives(source, tmp_path):
    first, first_archived = version_of(source), version_of(archive_of(source, tmp_path / "first"))
    commit(source, GIT_COMMITTER_DATE="2099-01-01T00:00:00Z")
    assert Version("0.1.0") < first < version_of(source)
    assert Version("0.1.0") < first_archived < version_of(archive_of(source, tmp_path / "second"))
    run("git", "tag", "v0.3.0", cwd=source)
    commit(source)
    assert version_of(source).public == version_of(archive_of(source, tmp_path / "third")).public
    assert version_of(source).public == "0.3.0.post1"


@pytest.mark.parametrize("way", ["git URL", "sdist", "archive", "Containerfile"])
def test_pip_builds_the_version_of_the_commit_from(source, tmp_path, way):
    commit(source, GIT_COMMITTER_DATE="2099-01-01T00:00:00Z")
    expected = "0.2.0.post2+g" + run("git", "rev-parse", "--short=9", "HEAD", cwd=source).strip()
    quick = {"NODEFABRIC_METADATA_ONLY": "1"}
    if way == "git URL":
        wanted = f"git+file://{source}"
    elif way == "sdist":
        run(sys.executable, "-m", "build", "--no-isolation", "--sdist", cwd=source, **quick)
        (wanted,) = source.glob("dist/*.tar.gz")
    elif way == "archive":
        wanted, expected = archive_of(source, tmp_path / "archive"), "0.2.0.dev4070908800"
    else:  # its `COPY . .` leaves out what .dockerignore names
        patterns = (source / ".dockerignore").read_text().split()
        ignored = {str(path) for pattern in patterns for path in source.glob(pattern)}
        wanted = shutil.copytree(
            source, tmp_path / "src", ignore=lambda at, names: [n for n in names if f"{at}/{n}" in ignored]
        )
    run(*PIP, "wheel", "--no-build-isolation", "--no-deps", wanted, cwd=tmp_path, **quick)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.name.split("-")[1] == expected
    assert zipfile.Path(wheel, "fabric_core/_version.py").read_text() == f'version = "{expected}"\n'


def test_pip_has_the_version_of_the_code_and_brings_mpi4py_only_on_request():
    assert importlib.metadata.version("nodefabric") == VERSION
    wanted = [line for line in importlib.metadata.requires("nodefabric") if line.startswith("mpi4py")]
    assert wanted and all("extra ==" in line for line in wanted)


def test_a_build_drops_what_an_earlier_one_made_of_modules_that_have_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    modules = {"ext_modules": [Extension("nodefabric._libnf.core", [])]}
    build = runpy.run_path("setup.py")["Build"](Distribution(modules))
    build.build_lib, build.build_extensions = str(tmp_path), lambda: None
    build.ensure_finalized()
    kept = {build.get_ext_filename("nodefabric._libnf.core"), "nodefabric/sync.py"}
    (tmp_path / "nodefabric/_libnf").mkdir(parents=True)
    for name in (*kept, build.get_ext_filename("nodefabric.sync"), "nodefabric/deleted.py"):
        (tmp_path / name).touch()
    build.run()
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.*")} == kept
