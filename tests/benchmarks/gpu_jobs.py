"""Models of the usual kinds for `on_gpu.py`. Their weights are random, and their inputs are drawn on the device."""

import functools
from typing import NamedTuple

import pytorch_lightning as pl
import torch
import transformers as hf
from torch import nn
from torch.nn.functional import cross_entropy, interpolate, max_pool2d
from torch.utils.data import DataLoader

ROWS = 20_000
BF16, FP16, ACCUMULATED = {"precision": "bf16-mixed"}, {"precision": "16-mixed"}, {"accumulate_grad_batches": 2}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([self.block(3, 32), self.block(32, 64), self.block(64, 128)])
        self.up, self.out = nn.ModuleList([self.block(192, 64), self.block(96, 32)]), nn.Conv2d(32, 10, 1)

    @staticmethod
    def block(inputs, width):
        first = nn.Conv2d(inputs, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU()
        return nn.Sequential(*first, nn.Conv2d(width, width, 3, padding=1), nn.SiLU())

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([skips.pop(), interpolate(x, scale_factor=2)], 1))
        return self.out(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(5000, 256), nn.Linear(512, 5000)
        self.lstm = nn.LSTM(256, 512, 2, batch_first=True)

    def forward(self, x):
        return self.out(self.lstm(self.embed(x))[0]).flatten(0, 1)


def cnn(width, pool):
    features = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, width, 3)
    pooling = (nn.ReLU(), nn.MaxPool2d(pool)) if pool > 1 else ()
    return nn.Sequential(*features, *pooling, nn.Dropout(0.2), nn.Flatten(), nn.Linear(width * (60 // pool) ** 2, 10))


def built(cls, **config):
    return lambda: cls(cls.config_class(**config))


def images(side):
    return lambda count, device: torch.rand(count, 3, side, side, device=device)


def tokens(length):
    return lambda count, device: torch.randint(5000, (count, length), device=device)


class Spec(NamedTuple):
    build: object
    draw: object  # None for sentences of 8 to 384 tokens, which the loader pads
    flags: dict


RESNET = built(hf.ResNetForImageClassification, num_labels=1000)
RESNET_18 = built(hf.ResNetForImageClassification, layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
SMALL = {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 2048}
BERT = built(hf.BertForSequenceClassification, num_hidden_layers=4, **SMALL)
WHOLE = {"ResNet-50": Spec(RESNET, images(224), BF16), "GPT-2": Spec(built(hf.GPT2LMHeadModel), tokens(512), BF16)}
CAPPED = {
    "ResNet-50": WHOLE["ResNet-50"],
    "ResNet-50, accumulated": Spec(RESNET, images(160), FP16 | ACCUMULATED),
    "ResNet-18, cudnn.benchmark": Spec(RESNET_18, images(224), {"benchmark": True}),
    "MobileNet": Spec(built(hf.MobileNetV2ForImageClassification), images(160), FP16),
    "ConvNeXt": Spec(built(hf.ConvNextForImageClassification), images(160), BF16),
    "ViT": Spec(built(hf.ViTForImageClassification, num_hidden_layers=8, **SMALL), images(224), BF16),
    "small GPT-2": Spec(built(hf.GPT2LMHeadModel, n_layer=4, n_embd=384, n_head=6), tokens(64), BF16),
    "small Llama": Spec(built(hf.LlamaForCausalLM, num_hidden_layers=6, **SMALL), tokens(128), BF16 | ACCUMULATED),
    "small BERT": Spec(BERT, tokens(128), FP16),
    "small BERT, uneven": Spec(BERT, None, BF16),
    "U-Net": Spec(UNet, images(128), {}),
    "LSTM": Spec(Recurrent, tokens(64), {}),
    "CNN": Spec(lambda: cnn(64, pool=2), images(64), {}),
    "CNN, 16-mixed": Spec(lambda: cnn(8, pool=1), images(64), FP16),
}


class Job(pl.LightningModule):
    def __init__(self, spec, batch_size=8):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.draw, self.batch_size, self.rows = spec.build().train(), spec.draw, batch_size, ROWS
        self.lr = 1e-5
        self.lengths = (4 + torch.randn(ROWS) / 2).exp().clamp(8, 384).long()

    def loader(self, rows):
        if self.draw:
            return DataLoader(range(rows), self.batch_size)
        sentences = [torch.ones(length, dtype=torch.long) for length in self.lengths[:rows].tolist()]
        pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True)
        return DataLoader(sentences, self.batch_size, shuffle=True, collate_fn=pad)

    def train_dataloader(self):
        return self.loader(self.rows)

    def val_dataloader(self):
        return self.loader(self.rows // 2)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return self.draw(len(batch), self.device) if self.draw else batch

    def loss(self, x):
        if isinstance(self.net, hf.PreTrainedModel):
            return self.net(x, labels=x if self.net.can_generate() else x.new_zeros(len(x), dtype=torch.long)).loss
        scores = self.net(x)
        return cross_entropy(scores, torch.zeros_like(scores[:, 0], dtype=torch.long))

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=len(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)
