import functools
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


# Each takes half a minute or more. They start first, so that the workers end together.
LONGEST = """
    flops/test_counts frameworks/test_lightning trainers/test_loops jobs/test_killed_job
    frameworks/test_huggingface jobs/test_demo storage/test_jobs speedups/test_cache_jobs
    cluster/test_hosts jobs/test_installed core/test_launcher advice/test_faults cluster/test_slurm
    frameworks/test_torchrec stalls/test_hang_timeout speedups/test_publish
""".split()  # noqa: SIM905


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would go by the number of tests in a file


def pytest_collection_modifyitems(items):
    places = {f"tests/{name}.py": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))


@functools.cache
def _has_gpu():
    check = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", check]).returncode == 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def _own_config(tmp_path_factory):
    """So that a peak which the user has calibrated changes no test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield
