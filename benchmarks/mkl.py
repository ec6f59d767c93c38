"""Gives PyTorch its full speed on AMD's processors.

Its matrix library, MKL, keeps the fastest kernels for Intel's. It asks one function who made the
processor, and a preloaded library can answer in its place.
"""

import functools
import shutil
import subprocess
import sys

_ANSWER = "int mkl_serv_intel_cpu_true(void) { return 1; }"


@functools.cache
def variables(vendor, folder):
    """Returns what to add to a peer's environment, and builds the library into `folder`."""
    if vendor != "AuthenticAMD":
        return {}
    if not shutil.which("cc"):
        sys.exit("On an AMD processor, PyTorch's side needs a C compiler, cc, to be timed fairly.")
    library = folder / "any_vendor.so"
    folder.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-o", library, "-x", "c", "-"]
    subprocess.run(command, input=_ANSWER, text=True, check=True)
    return {"LD_PRELOAD": str(library)}
