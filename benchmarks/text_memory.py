"""Measure the peak resident memory for a corpus, and for ten times its text. Needs Linux."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from adactflow.data.text.corpus import read_chunks
from benchmarks.timing import ResultTable, print_table

# Prints the CPU seconds of tokenizing, and the peak in MB after each stage.
SCRIPT = """
import itertools, sys, time
import adactflow
from adactflow.data import Text

def print_peak():
    print(round(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 / 1e6))

settings = {"path": sys.argv[1], "tokenizer": sys.argv[2] or None}
start_time = time.process_time()
loader = Text(**settings).train_dataloader()
print(f"{time.process_time() - start_time:.1f}")
print_peak()
for _ in itertools.islice(loader, 5000):
    pass
print_peak()
limits = {f"limit_{split}_batches": 2 for split in ("train", "val", "test")}
trainer = {**limits, "val_check_interval": 1.0, "default_root_dir": sys.argv[3]}
adactflow.fit("text", data=settings, trainer=trainer, verbose=False)
print_peak()
"""


def measure_memory(source_path: Path, tokenizer: str) -> ResultTable:
    """Use one file without newlines, and an empty cache, for each size."""
    stages = ("tokenizing", "5,000 batches", "fit")
    yield ["MB of text", "CPU seconds to tokenize", *(f"peak MB after {s}" for s in stages)]
    for copy_count in (1, 10):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "corpus.txt")
            with path.open("wb") as file:
                for _ in range(copy_count):
                    file.writelines(c.replace(b"\n", b" ") for c in read_chunks(source_path))
            output = subprocess.check_output(
                [sys.executable, "-c", SCRIPT, path, tokenizer, directory],
                env={**os.environ, "ADACTFLOW_CACHE": directory},
                text=True,
            )
            figures = [line for line in output.splitlines() if line[:1].isdigit()]
            yield [f"{path.stat().st_size / 1e6:.1f}", *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="a text file, which may be compressed")
    parser.add_argument("--tokenizer", default="", help="a Hub name; by default bytes")
    arguments = parser.parse_args()
    print_table(measure_memory(arguments.path, arguments.tokenizer))


if __name__ == "__main__":
    main()
