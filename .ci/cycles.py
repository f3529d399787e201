"""Fails if files import each other in a cycle. import-linter's contracts see only packages.

Imports inside functions count. Those under TYPE_CHECKING never run, so they do not.
"""

import graphlib
import sys

import grimp
from importlinter.api import read_configuration

packages = read_configuration()["session_options"]["root_packages"]
graph = grimp.build_graph(*packages, exclude_type_checking_imports=True, cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
try:
    graphlib.TopologicalSorter(imports).prepare()
except graphlib.CycleError as error:
    sys.exit(f"These files import each other: {' -> '.join(reversed(error.args[1]))}")
print(f"No cycle among {len(imports)} files.")
