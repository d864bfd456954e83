# The job of docs/ship-a-class.md. examples/banking77.py writes the model and the tables.
output: runs/banking77

model:
  class_path: lightning_extend.AddClasses
  init_args:
    base:
      class_path: lightning_extend.data.transformers_model
      init_args:
        name: bank/model
    new_classes: [request_refund]
    max_cannibalisation: 0.01

data:
  class_path: lightning_extend.data.TextTable
  init_args:
    train:
      - bank/history.csv
      - {path: bank/known.csv, label: request_refund}
    val: bank/recent.csv  # rows that the base was not trained on
    test: bank/test.csv
    batch_size: 64

trainer:
  max_epochs: 1
  callbacks:
    - class_path: lightning_extend.Cannibalisation
    - class_path: lightning_extend.LogitDrift
    - class_path: lightning_extend.Report
      init_args: {path: runs/banking77/report.html}
