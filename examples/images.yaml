# An ImageNet ResNet-18 gains four flowers. Run: lightning-extend fit --config examples/images.yaml
# flowers/ holds TensorFlow's flower photos (tensorflow.org/datasets/catalog/tf_flowers), one folder per class.
# Its fifth class, daisy, is ImageNet's class 985: the base calls many of the others daisies, so it needs examples.
output: runs/flowers

model:
  class_path: lightning_extend.AddClasses
  init_args:
    base:
      class_path: lightning_extend.data.timm_model
      init_args:
        name: timm/resnet18.a1_in1k
    new_classes: [dandelion, roses, sunflowers, tulips]

data:
  class_path: lightning_extend.data.ImageFolder
  init_args:
    train: flowers/train
    test: flowers/test

trainer:
  max_epochs: 1
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args: {project: flowers, offline: true, save_dir: runs/flowers}
  callbacks:
    - class_path: lightning_extend.Cannibalisation
    - class_path: lightning_extend.LogitDrift
