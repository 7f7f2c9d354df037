"""Models from the wild: each is tuned, and equals the run by hand."""

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import facades
import finders
from tests.facades.test_doors import assert_as_by_hand, through_callbacks, through_tuner
from tests.kit import Blobs, Classifier, make_trainer, outcome, seeded

pytestmark = pytest.mark.integration
TUNING = {"scale_batch_size_kwargs": {"max_val": 16}, "lr_find_kwargs": {"num_training": 8}}


@pytest.mark.parametrize("door", [through_tuner, through_callbacks])
@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_precision(door, precision):
    assert_as_by_hand(door, flags={"precision": precision})


def test_a_gradient_scaler():
    def run(tunes, **values):
        plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        model, trainer = seeded(**values), make_trainer(plugins=[plugin])
        if tunes:
            facades.tune(trainer, model, **TUNING)
        trainer.fit(model)
        return dict(model.hparams), outcome(trainer, model), trainer.scaler.state_dict()

    tuned = run(True)
    assert tuned == run(False, **tuned[0])


@pytest.mark.parametrize("whole", [True, False])
def test_torch_compile(whole):
    class Silent(Classifier):
        """Lightning's `self.log` cannot be compiled by this torch, with or without tuning."""

        def training_step(self, batch, batch_idx):
            return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

        validation_step = training_step

    def run(tunes, **values):
        torch.compiler.reset()
        graphs = []

        def backend(graph, inputs):
            if not finders.in_trial():
                graphs.append([tuple(getattr(each, "shape", ())) for each in inputs])
            return graph.forward

        model, trainer = seeded(Silent, **values), make_trainer(max_epochs=2)
        if not whole:
            model.backbone = torch.compile(model.backbone, backend=backend)
        given = torch.compile(model, backend=backend) if whole else model
        if tunes:
            facades.tune(trainer, given, **TUNING)
        trainer.fit(given)
        return dict(model.hparams), outcome(trainer, model), graphs

    tuned = run(True)
    assert tuned == run(False, **tuned[0])


def test_a_nested_omegaconf_config():
    from omegaconf import OmegaConf

    class Configured(Classifier):
        def __init__(self, cfg):
            super().__init__()
            self._hparams.clear()
            self.save_hyperparameters(cfg)
            self.cfg = cfg

        def train_dataloader(self):
            return DataLoader(Blobs(), batch_size=self.cfg.data.batch_size, shuffle=True)

        val_dataloader = train_dataloader

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.cfg.optim.lr, weight_decay=self.cfg.optim.decay)

    def run(tunes, lr="???", batch_size=2):
        cfg = OmegaConf.create(
            {"optim": {"lr": lr, "decay": "${base}"}, "data": {"batch_size": batch_size}, "base": 0.1}
        )
        OmegaConf.set_struct(cfg, True)
        model = seeded(Configured, cfg)
        flags = {"auto_lr_find": "cfg.optim.lr", "auto_scale_batch_size": "cfg.data.batch_size"}
        trainer = make_trainer(cls=facades.Trainer, **flags)
        if tunes:
            trainer.tune(model, **TUNING)
        trainer.fit(model)
        return (
            (cfg.optim.lr, cfg.data.batch_size),
            OmegaConf.to_container(model.hparams_initial),
            outcome(trainer, model),
        )

    tuned = run(True, lr=1e-7)
    assert tuned == run(False, *tuned[0])


def test_a_hugging_face_model_with_a_padding_collator():
    import tokenizers
    import transformers

    words = ["[PAD]", "[UNK]", "good", "bad", "film", "very", "not", "the", "a"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(9), strict=True)), "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")
    texts = [("the very " * (1 + row % 3 + 9 * (row == 57)) + words[2 + row % 2], row % 2) for row in range(64)]

    class Sentiment(pl.LightningModule):
        def __init__(self, lr=1e-7, batch_size=2):
            super().__init__()
            self.save_hyperparameters()
            sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
            self.bert = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, **sizes))
            self.rows = [{**tokenizer(text), "label": label} for text, label in texts]

        def training_step(self, batch, batch_idx):
            if batch["input_ids"].numel() > 200:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return self.bert(**batch).loss

        def train_dataloader(self):
            collate = transformers.DataCollatorWithPadding(tokenizer)
            return DataLoader(self.rows, batch_size=self.hparams.batch_size, shuffle=True, collate_fn=collate)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
            schedule = transformers.get_linear_schedule_with_warmup(
                optimizer, 2, self.trainer.estimated_stepping_batches
            )
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def run(tunes, **values):
        model, trainer = seeded(Sentiment, **values), make_trainer(max_epochs=2)
        if tunes:
            facades.tune(trainer, model, **TUNING)
        trainer.fit(model)
        return dict(model.hparams), outcome(trainer, model)

    tuned = run(True)
    assert tuned[0]["batch_size"] == 8, "the one long text has 21 tokens"
    assert tuned == run(False, **tuned[0])
    with pytest.warns(UserWarning, match="pieces"):
        make_trainer(facades.OutOfMemoryRecovery(), max_epochs=1).fit(Sentiment(batch_size=32))
