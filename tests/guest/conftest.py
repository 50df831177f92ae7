"""Each folder here is a suite that is collected only inside the virtual machine; see test_suites.py."""

import os
from pathlib import Path

if os.environ.get("GUEST_RUN"):
    collect_ignore = ["test_suites.py"]
else:
    collect_ignore = [path.name for path in Path(__file__).parent.iterdir() if path.is_dir()]
