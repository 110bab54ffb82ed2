# DETR with a ResNet-50 backbone (Carion et al., 2020), trained on COCO. Apache-2.0.
version: 1
source: hf://facebook/detr-resnet-50@1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b/model.safetensors
sha256: 830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81
family: detr
input_size:
  width: 640
  height: 480
preprocess:
  resize: stretch
  channels: rgb
  # value = (pixel * scale - mean) / std, with ImageNet's statistics.
  scale: 0.00392156862745098
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
labels: coco91
