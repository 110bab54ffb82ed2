family: yolox
labels:
- a
- new
- c
sha256: f20f8bc727f1db8b6c3ed5d567b0f36a73417eff8a8764495d7ccb7dbf71fd4e
source: v2.onnx
version: 1
