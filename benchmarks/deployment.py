"""Measure exported models in ONNX Runtime, on one thread.

python -m benchmarks.deployment train DIRECTORY    # with CIFAR-10's train.npz and test.npz
python -m benchmarks.deployment accuracy DIRECTORY CHECKPOINT
python -m benchmarks.deployment resnet DIRECTORY CHECKPOINT
python -m benchmarks.deployment vit
python -m benchmarks.deployment vgg
"""

import argparse
import copy
import functools
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import adactflow
from adactflow.backbones.vgg import vgg
from adactflow.deploy.export import serialize_onnx
from benchmarks import timing
from benchmarks.fine_tuning import load_cifar10_sample

ROUND_COUNT = 25
WARMUP_ROUND_COUNT = 2
IMAGE_SIZE = 224
REDUCED_HINGE_COUNTS = (5, 4)
EVALUATION_BATCH_SIZE = 20
LATENCY_HEADER = ["export", "original, ms", "latency ratio"]


def create_session(model: bytes | Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def compare_latencies(
    original: nn.Module, variants: Mapping[str, nn.Module], x: Tensor, is_int8: bool = False
) -> Iterator[list[str]]:
    """Time the exports on one image, in turn. CPU time depends little on other processes."""
    sessions = [
        create_session(serialize_onnx(model, x[:2], "", [x] if is_int8 else None).content)
        for model in (original, *variants.values())
    ]
    seconds = np.empty((WARMUP_ROUND_COUNT + ROUND_COUNT, len(sessions)))
    for round_index, session_index in np.ndindex(seconds.shape):
        start_time = time.thread_time()
        sessions[session_index].run(None, {"inputs": x[:1].numpy()})
        seconds[round_index, session_index] = time.thread_time() - start_time
    baseline, *others = seconds[WARMUP_ROUND_COUNT:].T
    milliseconds = timing.format_milliseconds(statistics.median(baseline))
    for label, other in zip(variants, others, strict=True):
        yield [label, milliseconds, f"{statistics.median(other / baseline):.2f}"]


def measure_resnet(directory: Path, checkpoint: Path) -> timing.ResultTable:
    """Time the checkpoint's network, without its resizing, against the same weights with ReLU."""
    predictor = adactflow.load(checkpoint)
    task = predictor.module.trained
    images = predictor.read_inputs(load_cifar10_sample(directory)["x"][:8]).samples[:]
    x = F.interpolate(task.prepare_inputs(torch.tensor(images)), IMAGE_SIZE, mode="bicubic")
    x = x.contiguous()
    original = timm.create_model("resnet18", num_classes=10).eval()
    converted = adactflow.convert(copy.deepcopy(original), "adact", x[:1])
    converted.load_state_dict(task.network.state_dict())
    original.load_state_dict(task.network.state_dict(), strict=False)
    variants = {"float32": converted}
    for count in REDUCED_HINGE_COUNTS:
        reduced = variants[f"float32, {count} hinges"] = copy.deepcopy(converted)
        adactflow.simplify(reduced, x[:2], count)
    yield LATENCY_HEADER
    yield from compare_latencies(original, {"int8": converted}, x, is_int8=True)
    yield from compare_latencies(original, variants, x)


def measure_vit() -> timing.ResultTable:
    """Time ViT-S with random weights and curves, on which float32 latency does not depend."""
    torch.manual_seed(0)
    x = torch.randn(2, 3, IMAGE_SIZE, IMAGE_SIZE)
    original = timm.create_model("vit_small_patch16_224", num_classes=10).eval()
    converted = adactflow.convert(copy.deepcopy(original), "adact", x)
    for parameter in adactflow.curve_parameters(converted):
        nn.init.normal_(parameter, std=0.02)
    yield LATENCY_HEADER
    yield from compare_latencies(original, {"float32": converted}, x)


def measure_vgg() -> timing.ResultTable:
    """Time the untrained network of the `images` config at 32 pixels, against ReLU."""
    torch.manual_seed(0)
    x = torch.randn(2, 3, 32, 32)
    original = vgg(x.shape[1:], 10, blocks=3, batch_norm=True).eval()
    converted = adactflow.convert(copy.deepcopy(original), "adact", x, base="gelu", shared=True)
    for parameter in adactflow.curve_parameters(converted):
        nn.init.normal_(parameter, std=0.2)
    yield LATENCY_HEADER
    yield from compare_latencies(original, {"int8": converted}, x, is_int8=True)
    yield from compare_latencies(original, {"float32": converted}, x)


def train_checkpoint(directory: Path) -> timing.ResultTable:
    arrays = load_cifar10_sample(directory)
    data = {"class_path": "Arrays", "path": arrays, "augment": True, "batch_size": 64}
    model = {"backbone_args": {"name": "resnet18.a1_in1k", "pretrained": True, "image_size": 64}}
    run = adactflow.fit(["images", "pretrained"], data=data, model=model, trainer={"max_epochs": 4})
    return [["checkpoint"], [str(run.checkpoint)]]


def measure_accuracy(directory: Path, checkpoint: Path) -> timing.ResultTable:
    """Calibrate on training images, and score each export on test images."""
    arrays = load_cifar10_sample(directory)
    predictor = adactflow.load(checkpoint)
    images = predictor.read_inputs(arrays["x_test"]).samples[:].astype(np.float32)
    batches = np.split(images, len(images) // EVALUATION_BATCH_SIZE)
    variants = {"float32": {}, "int8": {"data": arrays["x"], "quantize": "int8"}}
    for count in REDUCED_HINGE_COUNTS:
        variants[f"float32, {count} hinges"] = {"data": arrays["x"], "hinges": count}
    yield ["export", "accuracy, %", "agreement with float32, %"]
    predictions = {}
    for label, arguments in variants.items():
        with tempfile.TemporaryDirectory() as output_directory:
            path = Path(output_directory, "model.onnx")
            adactflow.export(predictor, path, **arguments)
            run_session = functools.partial(create_session(path).run, None)
        outputs = np.concatenate([run_session({"inputs": batch})[0] for batch in batches])
        predictions[label] = outputs.argmax(1)
        references = arrays["y_test"], predictions["float32"]
        yield [label, *(f"{100 * np.mean(predictions[label] == r):.2f}" for r in references)]


def main() -> None:
    commands = {
        "train": train_checkpoint,
        "accuracy": measure_accuracy,
        "resnet": measure_resnet,
        "vit": measure_vit,
        "vgg": measure_vgg,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=commands)
    parser.add_argument("paths", nargs="*", type=Path)
    arguments = parser.parse_args()
    timing.print_table(commands[arguments.command](*arguments.paths))


if __name__ == "__main__":
    main()
