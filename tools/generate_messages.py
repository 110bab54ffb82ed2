"""Build a message package against the ROS wheels, and install it beside them.

Run it with the environment's own Python: generate_messages.py PACKAGE_DIR [PREFIX]
"""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

_BUILDER_INCLUDES = re.compile(r'"[^";]*/include/python3\.\d+;[^";]*/numpy/_?core/include"')


def repair_include_paths(prefix: Path) -> None:
    """Point the wheels' CMake files at our headers, as they name those of their builder."""
    ours = f'"{sysconfig.get_path("include")};{np.get_include()}"'
    for path in prefix.glob("share/*/cmake/*.cmake"):
        text = path.read_text()
        repaired = _BUILDER_INCLUDES.sub(lambda _: ours, text)
        if repaired != text:
            # Replacing the file whole survives an interrupt, and spares a hard-linked cache.
            partial = path.with_suffix(".partial")
            partial.write_text(repaired)
            partial.replace(path)


def generate(package: Path, destination: Path) -> int:
    """Return the build's exit code. Its output is long, so it is shown only on failure."""
    prefix = Path(sys.prefix)
    repair_include_paths(prefix)
    environment = os.environ | {
        "AMENT_PREFIX_PATH": str(prefix),
        "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
    }
    with tempfile.TemporaryDirectory() as build:
        configure = [
            *("cmake", "-S", str(package), "-B", build, "-G", "Ninja"),
            "-DBUILD_TESTING=OFF",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_INSTALL_PREFIX={destination}",
            f"-DCMAKE_PREFIX_PATH={prefix}",
            f"-DPython3_EXECUTABLE={sys.executable}",
        ]
        for command in (configure, ["cmake", "--build", build, "--target", "install"]):
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            if done.returncode:
                sys.stderr.write(done.stdout + done.stderr)
                return done.returncode
    return 0


if __name__ == "__main__":
    sys.exit(generate(Path(sys.argv[1]), Path(sys.argv[2] if sys.argv[2:] else sys.prefix)))
