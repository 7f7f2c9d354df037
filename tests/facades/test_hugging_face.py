"""The state that transformers keeps where a walk would miss it, or that holds only in one process."""

import os
import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import facades
import finders
import snapshot
from snapshot.objects import shapes
from tests.facades.test_script_values import start, weights
from tests.kit import Blobs, make_trainer, seeded
from tests.libraries import library

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("error:The snapshot")]
WORDS = ["[PAD]", "[UNK]", "[MASK]", "good", "bad", "film", "very"]
TEXTS = [f"{['<a>', '<b>', '<c>'][row % 3]} very {WORDS[3 + row % 2]} film" for row in range(24)]


def new_tokenizer():
    tokenizers = library("tokenizers")
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "[PAD]", "mask_token": "[MASK]"}
    return library("transformers").PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def new_bert():
    transformers = library("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(WORDS), **sizes))


class Masked(pl.LightningModule):
    def __init__(self, lr=1e-4, pretrained=None, added=("<a>", "<b>", "<c>"), masks_seed=None):
        super().__init__()
        self.lr, self.tokenizer, transformers = lr, new_tokenizer(), library("transformers")
        self.bert = transformers.BertForMaskedLM.from_pretrained(pretrained).train() if pretrained else new_bert()
        Masked.added = list(added)  # which no snapshot reaches, as none does a global set
        self.collator = transformers.DataCollatorForLanguageModeling(
            self.tokenizer, mlm_probability=0.6, seed=masks_seed
        )

    def setup(self, stage):
        if self.tokenizer.add_tokens(self.added):
            self.bert.resize_token_embeddings(len(self.tokenizer), mean_resizing=False)

    def training_step(self, batch):
        return self.bert(**batch).loss

    def collate(self, texts):
        return self.collator(list(map(self.tokenizer, texts)))

    def train_dataloader(self):
        return DataLoader(TEXTS, 6, shuffle=True, collate_fn=self.collate)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


def test_tokens_that_setup_adds_are_taken_back_after_each_trial():
    model, trainer = seeded(Masked), make_trainer()
    facades.tune(trainer, model)
    assert len(model.tokenizer) == len(WORDS)
    trainer.fit(model)
    assert model.lr != 1e-4 and weights(model) == weights(start(seeded(Masked, model.lr), url=None))


@pytest.mark.parametrize("is_in_place", [True, False])
def test_a_restore_brings_back_the_added_tokens(is_in_place):
    model, trainer = seeded(Masked), make_trainer()
    model.tokenizer.add_tokens(["<kept>"])
    taken = snapshot.capture(trainer, model, url="taken")
    if not is_in_place:
        model, trainer, taken = seeded(Masked), make_trainer(), "taken"
    model.tokenizer.add_tokens(["<dropped>", "<too>"])
    snapshot.restore(taken, trainer, model)
    assert model.tokenizer("<kept> <too>")["input_ids"][:2] == [len(WORDS), 1]
    assert len(model.tokenizer) == len(WORDS) + 1


def test_a_restart_has_the_added_tokens_in_the_order_that_the_run_began_with():
    whole = start(seeded(Masked), url=None)
    start(seeded(Masked), crash_at=5)
    for order in ("<c> <a> <b>", "<b> <a> <c>"):  # the second start finds a finished run
        model = start(seeded(Masked, added=order.split()))
        assert weights(model) == weights(whole) and model.tokenizer.get_vocab() == whole.tokenizer.get_vocab()


def test_a_finished_run_that_was_stored_without_the_added_tokens_is_still_the_same(monkeypatch):
    def data():
        module = pl.LightningDataModule.from_datasets(Blobs(), batch_size=8)
        module.tokenizer = new_tokenizer()
        return module

    with monkeypatch.context() as patches:
        patches.setattr(shapes, "is_a_tokenizer", lambda cls: False)
        whole = start(seeded(), data())
    assert weights(start(seeded(), data())) == weights(whole)


def test_a_tokenizer_that_numbers_its_words_otherwise_is_refused(monkeypatch):
    start(seeded(Masked), crash_at=5)
    monkeypatch.setitem(globals(), "WORDS", [*WORDS[:3], *reversed(WORDS[3:])])
    with pytest.raises(snapshot.UsageError, match="the tokenizer's vocabulary"):
        start(seeded(Masked))


def test_a_seeded_collator_goes_on_with_its_masks_in_another_process(monkeypatch):
    whole = start(seeded(Masked, masks_seed=1), url=None)
    with monkeypatch.context() as patches:
        patches.setattr(os, "getpid", lambda: 1)
        start(seeded(Masked, masks_seed=1), crash_at=5)
    assert weights(start(seeded(Masked, masks_seed=1))) == weights(whole)


def test_a_generation_config_keeps_the_hash_of_this_process():
    def generating(its_hash):
        model = seeded(Masked)
        model.generation_config = library("transformers").GenerationConfig()
        model.generation_config._original_object_hash = its_hash
        return model

    start(generating(9150907150339741709), crash_at=5)
    assert start(generating(-4087421190613419382)).generation_config._original_object_hash == -4087421190613419382


def test_another_pretrained_model_is_refused_and_one_that_has_moved_is_not():
    for seed, folder in enumerate(["first", "second"]):
        seeded(new_bert, seed=seed).save_pretrained(folder)
    whole = start(seeded(Masked, pretrained="first"), url=None)
    start(seeded(Masked, pretrained="first"), crash_at=5)
    with pytest.raises(snapshot.UsageError, match="it differs in the pretrained model"):
        start(seeded(Masked, pretrained="second"))
    assert weights(start(seeded(Masked, pretrained=shutil.move("first", "moved")))) == weights(whole)


def test_what_a_trial_exports_is_put_back():
    class Exports(Masked):
        def on_train_epoch_end(self):
            self.bert.save_pretrained("export")
            self.tokenizer.save_pretrained("export")
            library("huggingface_hub").ModelCard("---\n{}\n---\nOf a trial").save("export/README.md")

    new_tokenizer().save_pretrained("export")
    before = {each: each.read_bytes() for each in Path("export").iterdir()}
    finders.lr_find(make_trainer(), seeded(Exports), num_training=10)
    assert {each: each.read_bytes() for each in Path("export").iterdir()} == before


def test_a_backbone_can_be_named_through_a_property():
    model = seeded(Masked)
    make_trainer(facades.Finetuning("freeze", modules="bert.base_model", lr_find=False), max_epochs=1).fit(model)
    assert not any(each.requires_grad for each in model.bert.bert.encoder.parameters())
