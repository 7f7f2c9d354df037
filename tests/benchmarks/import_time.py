"""What importing the three packages adds to importing Lightning, beside Lightning's own import in the same runs."""

import os
import statistics
import subprocess
import sys

CODE = """
from time import perf_counter
start = perf_counter()
import pytorch_lightning
middle = perf_counter()
import facades, finders, snapshot
print(middle - start, perf_counter() - middle)
"""

if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    runs = [subprocess.check_output([sys.executable, "-c", CODE], text=True).split() for _ in range(9)]
    lightning, added = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    print(f"Lightning {lightning * 1e3:.0f} ms, snaptune adds {added * 1e3:.0f} ms")
