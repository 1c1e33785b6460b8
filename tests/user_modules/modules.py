"""LightningModules and data modules that know nothing of adactflow."""

import copy

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import BinaryF1Score


class Discs(Dataset):
    """Noisy images of a disc, with masks. Training images get noise from three generators."""

    def __init__(self, count, seed, size, is_augmented=False):
        generator = torch.Generator().manual_seed(seed)
        centers = torch.rand(count, 2, 1, 1, generator=generator) * size
        grid = torch.stack(torch.meshgrid(torch.arange(size), torch.arange(size), indexing="ij"))
        self.masks = ((grid - centers).norm(dim=1, keepdim=True) < size / 3).float()
        self.images = self.masks + 0.5 * torch.randn(self.masks.shape, generator=generator)
        self.is_augmented = is_augmented

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        if self.is_augmented:
            image = image + 0.1 * torch.randn_like(image) + 0.1 * np.random.normal()
        return {"image": image, "mask": self.masks[index], "name": f"disc {index}"}


class DiscData(LightningDataModule):
    def __init__(self, size: int = 8, has_own_generator: bool = False, is_random: bool = True):
        super().__init__()
        self.size = size
        self.is_random = is_random
        self.generator = torch.Generator().manual_seed(5) if has_own_generator else None

    def train_dataloader(self):
        dataset = Discs(24, 0, self.size, self.is_random)
        return DataLoader(dataset, 4, shuffle=self.is_random, generator=self.generator)

    def val_dataloader(self):
        return DataLoader(Discs(7, 1, self.size), 4)

    def test_dataloader(self):
        return DataLoader(Discs(5, 2, self.size), 4)


class Segmenter(LightningModule):
    """It has no `forward`, and does not save its hyperparameters."""

    def __init__(self, width: int = 4, scheduler: str = "plateau", dropout: float = 0.1):
        super().__init__()
        self.scheduler = scheduler
        self.network = self.build_network(width, dropout)
        self.val_dice = BinaryF1Score()
        self.test_dice = BinaryF1Score()

    def build_network(self, width, dropout):
        layers = [nn.Conv2d(1, width, 3, padding=1), nn.ReLU(), nn.Dropout(dropout)]
        layers += [nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 1, 1)]
        return nn.Sequential(*layers)

    def compute_loss(self, batch):
        logits = self.network(batch["image"])
        return functional.binary_cross_entropy_with_logits(logits, batch["mask"]), logits

    def on_train_epoch_start(self):
        self.epoch_losses = []

    def training_step(self, batch, batch_idx):
        loss, _ = self.compute_loss(batch)
        self.epoch_losses.append(loss.item())
        self.log("train_loss", loss, on_epoch=True, batch_size=len(batch["name"]))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log_scores(batch, "val", self.val_dice)

    def test_step(self, batch, batch_idx):
        self.log_scores(batch, "test", self.test_dice)

    def log_scores(self, batch, split, dice):
        loss, logits = self.compute_loss(batch)
        dice.update(logits.sigmoid(), batch["mask"].int())
        self.log(f"{split}_loss", loss, batch_size=len(batch["name"]), sync_dist=True)
        self.log(f"{split}_dice", dice)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        schedulers = torch.optim.lr_scheduler
        if self.scheduler == "plateau":  # the threshold makes every epoch a plateau
            scheduler = schedulers.ReduceLROnPlateau(optimizer, "min", 0.5, 0, threshold=0.99)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}
        if self.scheduler == "numpy":  # its rates are NumPy scalars
            return [optimizer], [schedulers.LambdaLR(optimizer, lambda epoch: np.exp(-epoch))]
        scheduler = schedulers.OneCycleLR(optimizer, 0.02, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class UnetSegmenter(Segmenter):
    """A U-Net from segmentation_models_pytorch."""

    def build_network(self, width, dropout):
        import segmentation_models_pytorch

        return segmentation_models_pytorch.Unet(
            "tu-test_resnet", 3, None, decoder_channels=(width,) * 3, in_channels=1
        )


class Gan(LightningModule):
    """Manual optimization, with a moving average and its own loader."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2))
        self.critic = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1))
        self.average = copy.deepcopy(self.generator).requires_grad_(False)

    def train_dataloader(self):
        return DataLoader(torch.linspace(-1, 1, 32).view(16, 2), 4, shuffle=True)

    def training_step(self, real):
        generator_optimizer, critic_optimizer = self.optimizers()
        with self.toggled_optimizer(critic_optimizer):
            fake = self.generator(torch.randn_like(real))
            critic_loss = functional.softplus(self.critic(fake) - self.critic(real)).mean()
            self.update_weights(critic_optimizer, critic_loss)
        with self.toggled_optimizer(generator_optimizer):
            loss = -self.critic(self.generator(torch.randn_like(real))).mean()
            self.update_weights(generator_optimizer, loss)
        self.log("generator_loss", loss)

    def update_weights(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        self.clip_gradients(optimizer, 0.1, "norm")
        optimizer.step()

    def on_train_batch_end(self, *_):
        pairs = zip(self.average.parameters(), self.generator.parameters(), strict=True)
        for average, current in pairs:
            average.lerp_(current.detach(), 0.5)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01) for part in (self.generator, self.critic)]


class Regression(LightningModule):
    """Takes one SGD step per epoch, on fixed rows."""

    def __init__(self, network: nn.Module | None = None):
        super().__init__()
        self.network = network or nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1))

    def train_dataloader(self):
        return DataLoader([self.create_batch()], batch_size=None)

    def create_batch(self):
        inputs = torch.randn(16, 2, generator=torch.Generator().manual_seed(0))
        return inputs, inputs.prod(1, keepdim=True)

    def forward(self, inputs):
        return self.network(inputs)

    def training_step(self, batch, batch_idx):
        return functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.network.parameters(), 0.1)
