"""Convert torchvision's classifiers, one model per timm module, and transformers' and diffusers'.

Each must keep its logits, emit no warning, and call no fixed hidden activation afterwards.

    python scripts/sweep_models.py [PATTERN ...]
"""

import collections
import fnmatch
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.conversion import zoo


def main(patterns):
    model_counts = collections.Counter()
    passed_counts = collections.Counter()
    total_activation_count = 0
    for name in zoo.list_model_names():
        if patterns and not any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            continue
        library = name.partition("/")[0]
        model_counts[library] += 1
        start_time = time.perf_counter()
        try:
            activation_count = zoo.check_conversion(name)
        except Exception as error:  # one failure must not stop the sweep
            result = f"FAILED {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        else:
            passed_counts[library] += 1
            total_activation_count += activation_count
            result = f"{activation_count} activations"
        print(f"{name}: {result} ({time.perf_counter() - start_time:.0f} s)", flush=True)
    for library, model_count in model_counts.items():
        print(f"{library}: {passed_counts[library]} of {model_count} passed")
    print(f"{total_activation_count} activations converted in total")
    return 0 if passed_counts == model_counts else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
