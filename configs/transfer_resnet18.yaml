# The AdAct paper's transfer learning to CIFAR-10: ResNet-18, with AdAct in its last stage.
# The paper specifies `where` and `hinges`. The learning rate and the epochs are untuned.
data:
  class_path: CIFAR10
model:
  backbone: timm
  backbone_args: {name: resnet18.a1_in1k, pretrained: true, image_size: 224}
  activation: adact
  activation_args: {hinges: 3, init: leaky_relu}
  where: last_stage
  calibration: centered
  optimizer: adam
  optimizer_args: {lr: 0.0005}
trainer:
  max_epochs: 10
