import subprocess
from pathlib import Path

import pytest
import support

HEALTHY = {
    "percent": 87,
    "used": 30 << 30,
    "milliwatts": 512_500,
    "limit": 700_000,
    "millijoules": 9_000_000_000,
    "celsius": 66,
    "megahertz": 1755,
    "mask": 0x44,
    "corrected": 5,
    "uncorrected": 0,
    "rows": 2,
    "events": 1,
    "field91_0": 2,
    "field161_0": 1,
    "field162_1": 20,
    "field163_1": 300,
}


class Driver:
    """Sets what nvml_stub.c answers."""

    HANG = -1000

    def __init__(self, folder, libraries):
        self.folder = folder
        self.libraries = libraries
        self.set(0, init=0)
        for gpu in (1, 2):
            self.set(gpu, **HEALTHY)

    @staticmethod
    def uuid(gpu):
        return f"0000000{gpu}-aaaa-bbbb-cccc-dddddddddddd"

    def env(self, age="new"):
        return {"NVML_STUB": str(self.folder), "LD_LIBRARY_PATH": str(self.libraries / age)}

    def set(self, gpu, **values):
        """None makes a reading unsupported."""
        for key, value in values.items():
            (self.folder / "new").write_text(str(-3 if value is None else value))
            (self.folder / "new").replace(self.folder / f"{gpu}.{key}")

    def xid(self, gpu, code, instance=0xFFFFFFFF):
        with open(self.folder / f"{gpu}.xids", "a") as file:
            file.write(f"{code} {instance}\n")


@pytest.fixture(scope="session")
def stub_libraries(tmp_path_factory):
    compiler, folder = support.need("cc"), tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_name("nvml_stub.c")
    for age in ("new", "old"):
        (folder / age).mkdir()
        library = folder / age / "libnvidia-ml.so.1"
        command = [compiler, "-shared", "-fPIC", f"-D{age.upper()}", source, "-o", library]
        subprocess.run(command, check=True)
    # The loader stops at a file that it cannot load, so this hides a real driver too.
    (folder / "none").mkdir()
    (folder / "none" / "libnvidia-ml.so.1").touch()
    return folder


@pytest.fixture
def driver(tmp_path, stub_libraries):
    (tmp_path / "driver").mkdir()
    return Driver(tmp_path / "driver", stub_libraries)
