"""The package as users get it: installed outside the checkout, with torch or without."""

import importlib.metadata
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import support
from jobs import truth
from jobs.truth import drill
from packaging.requirements import Requirement

SIZE = truth.Size(layers=1, dim=64, context=32, batch=4)
STEPS = 12
FLAGS = f"{SIZE.flags} --steps {STEPS} --save-every 6 --eval-every 6 --workers 1 --compile none"
ENVIRONMENT = truth.environment(CUDA_VISIBLE_DEVICES="", PYTHONPATH=None)


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    """A new virtual environment, filled with no network from what this one has."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin" / "python"
        (self.packages,) = folder.glob("lib/python*/site-packages")

    def borrow_everything(self):
        """Our packages come after its own, and our .pth files, which name the checkout, do not."""
        (self.packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    def borrow_requirements(self, requirements):
        for requirement in map(Requirement, requirements or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                package = importlib.metadata.distribution(requirement.name)
                for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                    if not (self.packages / top).exists():
                        (self.packages / top).symlink_to(package.locate_file(top))
                self.borrow_requirements(package.requires)

    def install(self, source):
        options = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
        pip = [sys.executable, "-m", "pip", "--python", self.python]
        run(*pip, "install", *options, source, cwd=self.folder)
        found = run(self.python, "-c", "import ettprobe; print(ettprobe.__file__)", cwd=self.folder)
        assert Path(found.strip()).is_relative_to(self.packages)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of what the package is built from, as it is now, committed or not."""
    support.need("git")
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(support.ROOT / "ettprobe", folder / "ettprobe")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(support.ROOT / name, folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    settings = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    run("git", *settings, "commit", "--no-gpg-sign", "--no-verify", "-m", "Snapshot", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, so that a file missing from either shows."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=repository)
    (path,) = folder.glob("*.whl")
    return path


def train_with(source, folder):
    """Installs the package, runs the FSDP example under it, and returns the run and its report."""
    environment = Environment(folder / "venv")
    environment.borrow_everything()
    environment.install(source)
    python, listen = environment.python, drill.free_address()
    with drill.Job(
        folder / "job", FLAGS, ranks=2, listen=listen, python=python, env=ENVIRONMENT
    ) as job:
        truth.wait_for(lambda: job.records("start"), job)
        assert "ettprobe_" in drill.fetch(f"http://{listen}/metrics")
        truth.finish(job)
    return job.run, truth.report(job.run, python, ENVIRONMENT)


@pytest.fixture(scope="module")
def trained_from_wheel(wheel, tmp_path_factory):
    return train_with(wheel, tmp_path_factory.mktemp("wheel"))


def test_a_wheel_runs_the_main_job(trained_from_wheel):
    _, report = trained_from_wheel
    assert (report["state"], report["ranks_seen"], report["failures"]) == ("finished", 2, [])
    assert report["steps"] == {"kept": STEPS, "lost": 0}
    assert report["flops"]["model"] == pytest.approx(2 * STEPS * SIZE.flops, rel=1e-9)


def test_the_wheel_has_plotlys_licence_and_version(wheel):
    vendor = zipfile.Path(wheel, "ettprobe/views/html/vendor/")
    assert "Permission is hereby granted" in (vendor / "LICENSE").read_text("utf-8")
    banner = (vendor / "plotly-cartesian.min.js").read_text("utf-8")[:100]
    version = banner.partition(") v")[2].split()[0]
    assert version in (vendor / "README.md").read_text("utf-8")


def test_a_git_url_installs_what_the_wheel_holds(repository, wheel, tmp_path):
    environment = Environment(tmp_path / "venv")
    environment.borrow_everything()
    environment.install(f"git+{repository.as_uri()}")
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if name.startswith("ettprobe/"):
                assert (environment.packages / name).read_bytes() == archive.read(name), name
    assert "ettprobe" in run(environment.folder / "bin" / "ettprobe", "--version", cwd=tmp_path)


def test_a_copied_run_is_reported_without_torch(wheel, trained_from_wheel, tmp_path):
    environment = Environment(tmp_path / "venv")
    environment.install(wheel)
    (installed,) = importlib.metadata.distributions(path=[str(environment.packages)])
    environment.borrow_requirements(installed.requires)
    find_torch = "import importlib.util; print(importlib.util.find_spec('torch'))"
    assert run(environment.python, "-c", find_torch, cwd=tmp_path) == "None\n"

    original, report = trained_from_wheel
    copy = shutil.copytree(original, tmp_path / original.name)
    assert truth.report(copy, environment.python, ENVIRONMENT) == report
    text = run(environment.folder / "bin" / "ettprobe", "report", copy, cwd=tmp_path)
    assert "productive" in text
    run(environment.python, "-m", "ettprobe", "report", copy, "--html", "page.html", cwd=tmp_path)
    page = (tmp_path / "page.html").read_text("utf-8")
    assert f'data-key="ett">{report["ett"]:.1%}<' in page and "plotly.js" in page
