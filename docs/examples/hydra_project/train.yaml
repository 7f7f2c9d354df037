seed: 0
data:
  _target_: __main__.DigitsDataModule
  batch_size: 16
model:
  _target_: __main__.DigitsModule
  net:
    _target_: torch.nn.Sequential
    _args_:
      - {_target_: torch.nn.Linear, in_features: 64, out_features: 16}
      - {_target_: torch.nn.ReLU}
      - {_target_: torch.nn.Linear, in_features: 16, out_features: 10}
  optimizer:
    _target_: torch.optim.Adam
    _partial_: true
    lr: 0.001
  scheduler:
    _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
    _partial_: true
    patience: 3
trainer:
  _target_: lightning.Trainer
  max_epochs: 10
  default_root_dir: ${hydra:runtime.output_dir}
  callbacks:
    - {_target_: lightning.pytorch.callbacks.ModelCheckpoint, monitor: val/acc, mode: max}
    - {_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: val/acc, mode: max, patience: 5}
