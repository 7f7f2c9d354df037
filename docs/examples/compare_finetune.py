"""Find the weight decay and the two rates, the encoder's and the head's, for finetuning a pretrained model.

The model and the task are those of `finetune.py`.
"""

import argparse
import warnings

import pytorch_lightning as pl
import torch
from finetune import SentenceClassifier

import facades


class TwoRates(SentenceClassifier):
    def __init__(self, backbone_lr=2e-5, head_lr=1e-3, weight_decay=0.01):
        super().__init__(batch_size=32)
        self.backbone.embeddings.requires_grad_(False)
        self.backbone_lr, self.head_lr, self.weight_decay = backbone_lr, head_lr, weight_decay

    def configure_optimizers(self):
        groups = [
            {"params": self.backbone.encoder.parameters(), "lr": self.backbone_lr},
            {"params": self.head.parameters(), "lr": self.head_lr},
        ]
        optimizer = torch.optim.AdamW(groups, weight_decay=self.weight_decay, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=3, help="in runs. 0 trains with the customary values")
    parser.add_argument("--limit-batches", type=int, default=None, help="shorten the epochs, to try things out")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec)")
    pl.seed_everything(0)

    model = TwoRates()
    limits = {"limit_train_batches": args.limit_batches, "limit_val_batches": args.limit_batches}
    trainer = pl.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, enable_model_summary=False, **limits)
    if args.budget:
        candidates = {"backbone_lr": [2e-5, 1e-4], "head_lr": [1e-3, 1e-2], "weight_decay": [0.01, 1.0]}
        tuner = facades.Tuner(trainer)
        result = tuner.compare(model, candidates, monitor="val_accuracy", maximize=True, budget=args.budget)
        print(result)
        result.plot().savefig("comparison.png", dpi=110)
    trainer.fit(model)
    print(f"Validation accuracy: {trainer.callback_metrics['val_accuracy']:.1%}")


if __name__ == "__main__":
    main()
