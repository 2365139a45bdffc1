"""Python imports this as it starts, because `python -m attnd.shim` has put it on PYTHONPATH."""

import importlib.machinery
import importlib.util
import json
import os
import sys


def _run_the_shadowed_sitecustomize() -> None:
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_run_the_shadowed_sitecustomize()
if options := os.environ.get("_ATTND_SHIM"):
    import attnd.shim

    attnd.shim.install(**json.loads(options))
