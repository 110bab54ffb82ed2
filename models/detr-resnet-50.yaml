# DETR with a ResNet-50 backbone (Carion et al., 2020), trained on COCO. Apache-2.0.
version: 1
source: hf://facebook/detr-resnet-50@1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b/model.safetensors
sha256: 830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81
family: detr
# On 148 COCO images, 512×384 scores 33.0 mAP, this size 39.1, and 800×608 40.3 for 1.6 times the
# work. It suits 16:9 cameras too. For small objects, 1056×800 scores 42.7 for 2.7 times the work.
input_size:
  width: 640
  height: 480
preprocess:
  # The graph has no pixel mask to hide padding, and a letterbox costs over 11 mAP.
  resize: stretch
  channels: rgb
  # value = (pixel * scale - mean) / std, with ImageNet's statistics.
  scale: 0.00392156862745098
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
labels: coco91
