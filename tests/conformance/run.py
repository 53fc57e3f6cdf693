"""`make conformance`: runs every `check_*.py` here, or those named on the command line."""

import importlib
import sys
from pathlib import Path

names = sys.argv[1:] or sorted(path.stem for path in Path(__file__).parent.glob("check_*.py"))
outcomes = [importlib.import_module(f"tests.conformance.{name}").check() for name in names]
sys.exit(0 if outcomes and all(outcomes) else 1)
