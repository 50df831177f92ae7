"""Measurements of nodefabric beside its peers: `python -m benchmarks [NAME...]`.

Each module here is one measurement. The first line of its docstring describes it, and its
`run(report)` takes it. What they share is in `kit`, and the programs that they start are in `programs`.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "benchmarks" / "programs"

# Daemons and namespaces are set up by the tests' harness.
sys.path.append(str(ROOT / "tests"))
