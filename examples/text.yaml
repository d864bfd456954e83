# A sentiment model gains a third class, for support queries. Run: lightning-extend fit --config examples/text.yaml
output: runs/queries

model:
  class_path: lightning_extend.AddClasses
  init_args:
    base:
      class_path: lightning_extend.data.transformers_model
      init_args:
        name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    new_classes: [query]

data:
  class_path: lightning_extend.data.TextTable
  init_args:
    train:
      - reviews.csv                        # columns text and label; "positive" finds the class POSITIVE
      - {path: queries.csv, label: query}  # a text column is enough
    max_length: 128

trainer:
  max_epochs: 1
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args: {project: queries, offline: true, save_dir: runs/queries}
  callbacks:
    - class_path: lightning_extend.Cannibalisation
    - class_path: lightning_extend.LogitDrift
