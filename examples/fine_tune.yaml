# The flowers of images.yaml, with the whole network trained in two stages, and every callback watching.
# Run: lightning-extend fit --config examples/fine_tune.yaml
output: runs/fine_tune

model:
  class_path: lightning_extend.AddClasses
  init_args:
    base:
      class_path: lightning_extend.data.timm_model
      init_args:
        name: timm/resnet18.a1_in1k
    new_classes: [dandelion, roses, sunflowers, tulips]
    trainable: all
    distill: 1.0
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 1.0e-4}
    lr_scheduler:
      class_path: torch.optim.lr_scheduler.MultiStepLR
      init_args: {milestones: [2]}

data:
  class_path: lightning_extend.data.ImageFolder
  init_args:
    train: flowers/train

trainer:
  max_epochs: 4
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args: {project: flowers, offline: true, save_dir: runs/fine_tune}
  callbacks:
    - class_path: lightning_extend.DepthProbe
    - class_path: lightning_extend.ICKRefit
    - class_path: lightning_extend.LayerConvergence
    - class_path: lightning_extend.Cannibalisation
    - class_path: lightning_extend.LogitDrift
