# The monitors on a module of your own, whose first three scores are the old classes.
# Add it to your config: lightning-extend fit --config yours.yaml --config examples/monitors.yaml
trainer:
  callbacks+:
    - class_path: lightning_extend.Cannibalisation
      init_args:
        num_old: 3
        class_names: [cat, dog, bird, fox]
    - class_path: lightning_extend.LogitDrift
    # These two need validation loaders named old and new.
    - class_path: lightning_extend.Forgetting
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args: {monitor: forgetting/combined_error, patience: 5}
    - class_path: lightning_extend.Report
      init_args: {path: report.html}
