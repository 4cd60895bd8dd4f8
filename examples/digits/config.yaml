seed_everything: 42
ckpt_path: last
trainer:
  max_epochs: 6
  default_root_dir: runs/cli
  callbacks:
    - class_path: lightning_det.Deterministic
      init_args:
        on_divergence: raise
        ledger_dir: runs/cli/ledger
    - class_path: ModelCheckpoint
      init_args:
        dirpath: runs/cli
        every_n_train_steps: 100
        save_last: true
