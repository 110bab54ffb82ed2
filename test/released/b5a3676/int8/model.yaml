version: 1
source: model.onnx
sha256: 647f15b517c793b992b9bc2d54e7769ec21b09cd43cfbf99c597e0d96c07e609
family: yolox
preprocess:
  resize: letterbox
  channels: bgr
  scale: 1.0
  mean: [0.0, 0.0, 0.0]
  std: [1.0, 1.0, 1.0]
  pad: 0
labels: [person, crate]
accuracy:
  passed: true
  fp32_sha256: 8973b4cf8f4a7a039df0019a3b68ef75720171b3dc86b75f11b7aac9b84e56ef
  int8_layers: 2
  int8_multiply_adds: 0.981
  frames: 20
  scenes: 20
  score: 0.25
  iou: 0.65
  checks:
  - name: mAP
    fp32: 100.0
    int8: 100.0
    drop: 0.0
    interval: [-3.75, 3.75]
    limit: 1.0
    examples: 80
    verdict: passed, but the interval crosses the limit
  - name: recall of person
    fp32: 100.0
    int8: 100.0
    drop: 0.0
    interval: [-3.75, 3.75]
    limit: 2.0
    examples: 80
    verdict: passed, but the interval crosses the limit
