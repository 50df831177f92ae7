"""mpi4py's own tests. They are downloaded into .cache/, and are no part of this project."""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

RELEASE = "mpi4py-4.1.2"
SHA256 = "56860286dc45f20e8821e93cb06669e30462348bf866f685553fa4b712d58d02"
CACHE = Path(__file__).parents[2] / ".cache"
SUITE = CACHE / f"{RELEASE}-source"


def fetch_suite():
    if not SUITE.exists():
        CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-binary", "mpi4py"]
            subprocess.run([*download, "-d", folder, RELEASE.replace("-", "==")], check=True)
            archive = Path(folder, f"{RELEASE}.tar.gz")
            assert hashlib.sha256(archive.read_bytes()).hexdigest() == SHA256
            subprocess.run(["tar", "-xzf", archive, "-C", folder], check=True)
            Path(folder, RELEASE).rename(SUITE)
    return SUITE / "test"
