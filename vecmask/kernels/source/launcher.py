"""The compiler's program: `python -S -P launcher.py LIBRARY PACKAGE=FOLDER...`.

It can import the standard library and the packages that it is given, and nothing else of the user's: no
start-up code, no module that shadows another, no extension of numba's, and no YAML for numba's config file.
"""

import hashlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


class PackageFinder:
    """Finds each of these packages in its own folder, and none of its neighbours there."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._folders:
            return None
        return PathFinder.find_spec(name, [self._folders[name]])


def main(library: str, *packages: str) -> None:
    sys.meta_path.insert(0, PackageFinder(dict(package.split("=", 1) for package in packages)))
    # numba would optimise each kernel, and again with each of its callers. `object_code` does it once.
    os.environ["NUMBA_OPT"] = "0"
    from vecmask.kernels.library import REPLY
    from vecmask.kernels.source.compiler import object_code

    code = object_code(library)
    print(f"\n{REPLY} {hashlib.sha256(code).hexdigest()} {code.hex()}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
