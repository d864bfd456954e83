# A module of your own gains a flower head, and its ImageNet logits stay exact.
# Run: lightning-extend fit --config examples/two_heads.yaml
output: runs/two_heads

model:
  class_path: examples.two_heads.TwoHeads
  init_args:
    base:
      class_path: lightning_extend.data.timm_model
      init_args:
        name: timm/resnet18.a1_in1k
    classes: 5

data:
  class_path: lightning_extend.data.ImageFolder
  init_args:
    train: flowers/train
    class_names: [daisy, dandelion, roses, sunflowers, tulips]
    image_size: 128
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]

trainer:
  max_epochs: 2
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args: {project: two_heads, offline: true, save_dir: runs/two_heads}
  callbacks:
    - class_path: lightning_extend.GraphFreeze
      init_args: {protect: base.fc}
    - class_path: lightning_extend.LogitDrift
    - class_path: lightning_extend.ICKRefit
      init_args: {layer: new_head}
