# Up to three more layers in a sentiment model. Run: lightning-extend fit --config examples/grow.yaml
output: runs/grow

model:
  class_path: lightning_extend.AddLayer
  init_args:
    base:
      class_path: lightning_extend.data.transformers_model
      init_args:
        name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    after: [distilbert.transformer.layer.5, distilbert.transformer.layer.4]  # the steps take these in turn
    distill: 0.1
    links:
      - {layer: pre_classifier, where: previous_right, strength: 0.1}

grow:
  steps: 3
  patience: 2

data:
  class_path: lightning_extend.data.TextTable
  init_args:
    train: reviews.csv  # columns text and label
    val_fraction: 0.4   # half stops each step's training, and the steps share out the rest
    max_length: 128

trainer:
  max_epochs: 10
