family: yolox
labels:
- person
- crate
preprocess:
  pad: 0
sha256: 8973b4cf8f4a7a039df0019a3b68ef75720171b3dc86b75f11b7aac9b84e56ef
source: squares.onnx
version: 1
