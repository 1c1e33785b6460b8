# The AdAct paper's transfer learning to CIFAR-10: VGG11, with AdAct after its last two
# convolutions. The paper specifies `where` and `hinges`. The learning rate and epochs are untuned.
data:
  class_path: CIFAR10
model:
  backbone: torchvision
  backbone_args: {name: vgg11, pretrained: true, image_size: 224}
  activation: adact
  activation_args: {hinges: 3, init: leaky_relu}
  where: last_stage
  calibration: centered
  optimizer: adam
  optimizer_args: {lr: 0.0001}
trainer:
  max_epochs: 10
