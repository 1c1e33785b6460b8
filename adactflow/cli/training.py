"""The `fit`, `validate`, `test` and `compare` commands, which call the Python API."""

import sys
from pathlib import Path

import adactflow

DATA_HELP = """\
  -c, --config NAME             table, images, arrays, digits or a YAML file
  --data.path PATH              your table, image directory or .npz file
  --data.target COLUMN          the column of a table to predict
"""
FIT_HELP = """\
  --data.batch_size N           rows in a batch
  --model.activation NAME       adact, saaf, relu, ...; null converts nothing
  --model.backbone NAME         mlp, vgg, timm, ...
  --model PACKAGE.CLASS         your own LightningModule, in place of a backbone
  --model.optimizer NAME        adamw, anneal, olf, ...
  --model.optimizer_args.lr X   the learning rate
  --model.curve_lr X            the learning rate of the activations
  --trainer.max_epochs N        the number of epochs
  --trainer.devices N           GPUs, or processes, to train on
  --seed_everything N           the seed (default: 0)
  --ckpt_path FILE              resume from RUN/checkpoints/last.ckpt

example: adactflow fit -c table --data.path houses.csv --data.target price
"""
SCORING_HELP = """\
  --ckpt_path FILE              such as RUN/checkpoints/best.ckpt
  --data.path PATH              other data, of which every row is scored
  -c, --config FILE             RUN/config.yaml, for your own data module
  --trainer.devices N           GPUs, or processes, to score on
"""
COMPARE_HELP = """\
  --activations A,B             null is the unconverted model
  --optimizers A,B              every combination of these lists is a variant
  --placements A,B              values of model.where
  --hinges N,M                  hinge counts
  --baseline NAME               by default the unconverted model, or else ReLU
  --metric NAME                 any logged metric, such as test_auc
  --metric_mode min|max         which is better, if the name does not tell
  --learning_rates X,Y,Z        each variant uses its best, by validation
  --folds N                     folds (default: 5); 1 uses the test split
  --seeds N                     runs on each fold (default: 1; your module: 3)
  --jobs N                      parallel runs
  --output DIRECTORY            for the report and the runs

It also takes the options of `fit`. With no variants, it compares the
config's model with the unconverted one.
"""
HELP_FOOTER = """
--print_config shows the merged settings, --help-all describes every one,
and `adactflow plugins` lists the activations, optimizers and backbones."""
HELP_BY_COMMAND = {
    "fit": DATA_HELP + FIT_HELP,
    "validate": SCORING_HELP,
    "test": SCORING_HELP,
    "compare": DATA_HELP + COMPARE_HELP,
}


def run_command(command: str, argv: list[str], description: str) -> None:
    if "--help" in argv or "-h" in argv:
        print(f"usage: adactflow {command} [OPTIONS]\n{description}\n")
        print(HELP_BY_COMMAND[command] + HELP_FOOTER)
        return
    from adactflow.run.config.sources import split_command_line  # imports torch

    sys.path.append(str(Path.cwd()))  # for a `class_path`; it hides no installed package
    sources = split_command_line(["--help" if word == "--help-all" else word for word in argv])
    if command == "fit":
        adactflow.fit(sources)
    elif command == "compare":
        adactflow.compare(sources)
    else:
        adactflow.evaluate(None, sources, split="test" if command == "test" else "val")
