"""`ConvertActivations` and `ActivationMonitor` under a user's own Trainer."""

import copy
import pickle
import sys
from pathlib import Path

import lightning
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional

import adactflow
from adactflow import ActivationMonitor, ConvertActivations
from adactflow.run.isolation import isolate_process_state
from tests.user_modules import modules
from tests.user_modules.helpers import (
    MODULES,
    QUIET_ARGUMENTS,
    assert_equal_weights,
    build_trainer,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)


def build_mlp(output_count=1):
    return nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, output_count))


def list_converted_paths(module):
    return [path for path, child in module.named_modules() if isinstance(child, adactflow.AdAct)]


@pytest.mark.parametrize("is_manual", [False, True])
def test_curve_lr_and_penalties_equal_a_hand_written_loop(is_manual):
    class Scheduled(modules.Regression):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if is_manual:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
                self.lr_schedulers().step()
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    module = Scheduled()
    module.automatic_optimization = not is_manual
    inputs, targets = module.create_batch()
    expected = adactflow.convert(copy.deepcopy(module.network), "adact", inputs)
    optimizer = torch.optim.SGD(adactflow.parameter_groups(expected, 0.1, 0.7), momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(4):
        optimizer.zero_grad()
        loss = functional.mse_loss(expected(inputs), targets)
        (loss + 0.3 * expected[1].smoothness_penalty()).backward()
        optimizer.step()
        scheduler.step()

    callback = ConvertActivations(curve_lr=0.7, penalties={"smoothness": 0.3})
    trainer = build_trainer(callback, max_epochs=4)
    trainer.fit(module)

    torch.testing.assert_close(module.network.state_dict(), expected.state_dict())
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == [0.1 / 16]


@pytest.mark.filterwarnings("ignore:.*16-mixed")
def test_penalty_has_the_same_effect_with_a_gradient_scaler_and_a_fused_optimizer():
    class Fused(modules.Regression):
        def training_step(self, batch, batch_idx):
            with torch.autocast("cpu", enabled=False):
                return super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, fused=True)

    expected = Fused()
    module = copy.deepcopy(expected)
    scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    for trained, plugins in ((expected, None), (module, scaling)):
        callback = ConvertActivations(penalties={"smoothness": 1})
        build_trainer(callback, plugins=plugins, max_epochs=3).fit(trained)

    torch.testing.assert_close(module.state_dict(), expected.state_dict())


def test_curves_join_an_optimizer_that_lists_only_the_layers():
    class ListsLayers(modules.Regression):
        def configure_optimizers(self):
            layers = self.network[0], self.network[2]
            return torch.optim.SGD([p for layer in layers for p in layer.parameters()], 0.1)

    module = ListsLayers()
    build_trainer(ConvertActivations()).fit(module)

    (curve,) = adactflow.curve_parameters(module)
    assert curve.any()


def test_activations_of_a_teacher_and_of_the_loss_are_not_converted():
    class Distiller(modules.Regression):
        def __init__(self):
            super().__init__()
            self.teacher = build_mlp()
            self.hinge = nn.ReLU()

        def training_step(self, batch, batch_idx):
            return self.hinge(self.teacher(batch[0]) - self(batch[0]) + 1).mean()

    module = Distiller()
    build_trainer(ConvertActivations()).fit(module)

    assert list_converted_paths(module) == ["network.1"]
    assert "teacher    its weights are not trained" in adactflow.conversion_report(module)


def test_frozen_backbone_is_converted_only_if_where_names_it():
    def build_module():
        return modules.Regression(
            nn.Sequential(build_mlp(3).requires_grad_(False), nn.Linear(3, 1))
        )

    with pytest.raises(adactflow.UsageError, match=r"set `where` to network\.0"):
        build_trainer(ConvertActivations()).fit(build_module())
    module = build_module()
    build_trainer(ConvertActivations(where="network.0")).fit(module)

    assert adactflow.curve_parameters(module)[0].any()


def test_moving_average_inside_the_module_gets_the_same_conversion():
    module = modules.Gan()
    build_trainer(ConvertActivations()).fit(module)

    assert list_converted_paths(module) == ["generator.1", "critic.1", "average.1"]
    (averaged_curve,) = adactflow.curve_parameters(module.average)
    assert averaged_curve.any()
    assert not averaged_curve.requires_grad


def test_tracing_leaves_no_trace_in_the_module_or_the_generators():
    expected = modules.Segmenter()
    module = copy.deepcopy(expected)
    for trained, callbacks in ((expected, []), (module, [ConvertActivations("relu")])):
        torch.manual_seed(0)
        build_trainer(*callbacks).fit(trained, modules.DiscData(is_random=False))

    assert module.epoch_losses == expected.epoch_losses


def test_step_that_differentiates_the_network_is_traced():
    class PhysicsInformed(modules.Regression):
        def training_step(self, batch, batch_idx):
            inputs = batch[0].requires_grad_()
            (slopes,) = torch.autograd.grad(self(inputs).sum(), inputs, create_graph=True)
            return (slopes - 1).square().mean()

    module = PhysicsInformed()
    build_trainer(ConvertActivations()).fit(module)

    assert adactflow.curve_parameters(module)[0].any()


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
def test_example_input_array_takes_the_place_of_the_step():
    class TakesIterator(modules.Regression):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0], 0)

    module = TakesIterator()
    with pytest.raises(adactflow.UsageError, match="example_input_array"):
        build_trainer(ConvertActivations()).fit(module)
    module.example_input_array = torch.zeros(1, 2)
    build_trainer(ConvertActivations()).fit(module)

    assert list_converted_paths(module) == ["network.1"]


@pytest.mark.parametrize("hook_name", ["setup", "configure_model"])
def test_layers_that_a_hook_builds_are_converted_in_every_stage(hook_name):
    def build_layers(self, stage=None):
        self.network = self.build_network(4, 0)

    module = type("Lazy", (modules.Segmenter,), {hook_name: build_layers})()
    trainer = build_trainer(
        ConvertActivations(), ModelCheckpoint("saved"), enable_checkpointing=True
    )
    trainer.fit(module, modules.DiscData())
    trained_weights = copy.deepcopy(module.state_dict())
    trainer.test(module, modules.DiscData(), ckpt_path="best", verbose=False)

    assert all(curve.any() for curve in adactflow.curve_parameters(module))
    assert_equal_weights(module.state_dict(), trained_weights)


@pytest.mark.parametrize("activation", ["adact", "gelu"])
@pytest.mark.parametrize("weights_only", [False, True])
def test_checkpoint_loads_with_its_activations_or_not_at_all(activation, weights_only):
    module = modules.Regression()
    trainer = build_trainer(ConvertActivations(activation))
    trainer.fit(module)
    trainer.save_checkpoint("saved.ckpt", weights_only)
    inputs, _ = module.create_batch()

    for target in (modules.Regression, modules.Regression()):
        assert adactflow.load_from_checkpoint(target, "saved.ckpt")(inputs).equal(module(inputs))
    assert pickle.loads(pickle.dumps(module))(inputs).equal(module(inputs))
    with pytest.raises(RuntimeError, match=r"adactflow\.load_from_checkpoint"):
        modules.Regression.load_from_checkpoint("saved.ckpt")


def test_resuming_with_another_activation_raises_usage_error():
    trainer = build_trainer(ConvertActivations("gelu"))
    trainer.fit(modules.Regression())
    trainer.save_checkpoint("saved.ckpt")

    with pytest.raises(adactflow.UsageError, match=r"network\.1 is gelu.* but silu"):
        build_trainer(ConvertActivations("silu")).fit(modules.Regression(), ckpt_path="saved.ckpt")


def test_weight_averaging_must_follow_the_conversion_and_then_averages_the_curves():
    with pytest.raises(adactflow.UsageError, match="list it after"):
        build_trainer(EMAWeightAveraging(), ConvertActivations()).fit(modules.Regression())
    trainer = build_trainer(ConvertActivations(), EMAWeightAveraging(decay=0.5), max_epochs=3)
    trainer.fit(modules.Regression())
    trainer.save_checkpoint("saved.ckpt")

    loaded = adactflow.load_from_checkpoint(modules.Regression, "saved.ckpt")

    assert_equal_weights(loaded.state_dict(), trainer.lightning_module.state_dict())


@pytest.mark.parametrize("name", ["Segmenter", "Gan"], ids=["validation", "no validation"])
def test_monitor_logs_curves_and_inputs_to_tensorboard(name):
    logger = TensorBoardLogger("logs")
    monitor = ActivationMonitor()
    data = modules.DiscData() if name == "Segmenter" else None
    module = getattr(modules, name)()

    build_trainer(ConvertActivations(), monitor, logger=logger, max_epochs=2).fit(module, data)

    events = EventAccumulator(logger.log_dir).Reload()
    assert events.Images("activations")[-1].step == module.global_step
    path = list_converted_paths(module)[0]
    assert len(events.Scalars(f"outside/{path}")) == 2
    assert not module.get_submodule(path)._forward_pre_hooks
    if data is not None:
        inputs = module.network[0](next(iter(data.val_dataloader()))["image"])
        assert monitor.histograms[path].high == pytest.approx(inputs.quantile(0.999).item(), 0.05)


def test_lightning_cli_trains_resumes_and_tests_a_unet_with_two_more_entries(monkeypatch):
    callbacks = [
        {"class_path": "adactflow.ConvertActivations", "init_args": {"curve_lr": 0.1}},
        {"class_path": "adactflow.ActivationMonitor"},
    ]
    config = {
        "seed_everything": 0,
        "model": {"class_path": f"{MODULES}.UnetSegmenter"},
        "data": {"class_path": f"{MODULES}.DiscData", "init_args": {"size": 16}},
        "trainer": {**QUIET_ARGUMENTS, "logger": False, "callbacks": callbacks},
    }
    Path("cli.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.setattr(sys, "argv", ["main.py"])

    def run_cli(command, *flags):
        base_classes = lightning.LightningModule, lightning.LightningDataModule
        arguments = [command, "--config=cli.yaml", *flags]
        modes = {"subclass_mode_model": True, "subclass_mode_data": True}
        return LightningCLI(*base_classes, None, args=arguments, **modes)

    with isolate_process_state():
        first = run_cli("fit", "--trainer.max_epochs=1")
        first_path = first.trainer.checkpoint_callback.best_model_path
        resumed = run_cli("fit", "--trainer.max_epochs=2", f"--ckpt_path={first_path}")
        last_path = resumed.trainer.checkpoint_callback.best_model_path
        tested = run_cli("test", f"--ckpt_path={last_path}")

    paths = list_converted_paths(tested.model)
    assert {path.split(".")[1] for path in paths} == {"encoder", "decoder"}
    assert resumed.trainer.global_step == 12
    assert_equal_weights(tested.model.state_dict(), resumed.model.state_dict())
