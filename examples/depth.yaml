# A sentiment model learns a review's product category. Run: lightning-extend fit --config examples/depth.yaml
# With no extension given, the depths are probed; DepthProbe shows the scores and logs them.
output: runs/category

model:
  class_path: lightning_extend.AddOutput
  init_args:
    base:
      class_path: lightning_extend.data.transformers_model
      init_args:
        name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    name: category
    task: multiclass
    outputs: [dvd, kitchen]

data:
  class_path: lightning_extend.data.TextTable
  init_args:
    train:
      - {path: dvd.csv, label: dvd}
      - {path: kitchen.csv, label: kitchen}
    max_length: 128

trainer:
  max_epochs: 10
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args: {project: category, offline: true, save_dir: runs/category}
  callbacks:
    - class_path: lightning_extend.DepthProbe
