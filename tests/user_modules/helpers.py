import lightning
import torch

MODULES = "tests.user_modules.modules"
QUIET_ARGUMENTS = {
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}


def build_trainer(*callbacks, **arguments):
    defaults = {"max_epochs": 1, "logger": False, "enable_checkpointing": False}
    return lightning.Trainer(callbacks=list(callbacks), **QUIET_ARGUMENTS | defaults | arguments)


def build_config(module="Segmenter", init_args=None, data_args=None, trainer=None, **model):
    """Return the settings of a run of one of the modules in `MODULES`."""
    config = {
        "model": {"class_path": f"{MODULES}.{module}", "init_args": init_args or {}, **model},
        "trainer": {"max_epochs": 3, "logger": False, "accelerator": "cpu", **(trainer or {})},
    }
    if module.endswith("Segmenter"):
        config["data"] = {"class_path": f"{MODULES}.DiscData", "init_args": data_args or {}}
    return config


def read_last_weights(run):
    path = run.folder / "checkpoints" / "last.ckpt"
    return torch.load(path, weights_only=False)["state_dict"]


def assert_equal_weights(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


class InterruptAtEpoch(lightning.Callback):
    def __init__(self, epoch: int):
        self.epoch = epoch

    def on_train_batch_end(self, trainer, *_):
        if trainer.current_epoch == self.epoch:
            raise SystemExit(1)
