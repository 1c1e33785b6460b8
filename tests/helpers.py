import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).parents[1]


def run_python(*arguments, cwd=ROOT, check=True, **environment):
    """Run Python in a fresh process."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
    )
    assert not check or result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result


def pip_install(target, *sources):
    """Build and install local packages into the directory `target`, offline."""
    offline = "--no-index", "--no-deps", "--no-build-isolation"
    run_python("-m", "pip", "install", *offline, "--target", target, *sources)


def write_houses_csv(directory):
    """Write a CSV file in which `price` depends on the other columns, and `grade` on `price`."""
    generator = np.random.default_rng(0)
    size, age = generator.uniform(30, 200, (2, 203)).round(2)
    town = generator.choice(["Bath", "Leeds", "York"], 203)
    price = (1000 * size + 3e4 * np.sin(age / 30) + 5e4 * (town == "York")).round(1)
    grade = np.where(price > np.median(price), "dear", "cheap")
    lines = (",".join(map(str, row)) for row in zip(size, age, town, price, grade, strict=True))
    path = directory / "houses.csv"
    path.write_text("\n".join(["size,age,town,price,grade", *lines]) + "\n")
    return path


def perturb_parameters(module, scale=0.2):
    """Add normal noise with standard deviation `scale` to every parameter."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=scale)
    return module


def has_state_dict(module, state):
    current = module.state_dict()
    return current.keys() == state.keys() and all(torch.equal(current[k], state[k]) for k in state)
