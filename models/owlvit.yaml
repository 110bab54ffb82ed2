# OWL-ViT B/32 (Minderer et al., 2022), which finds what `prompts` names. Apache-2.0.
# It misses much, and must not be what protects people. See docs/prompts.md.
version: 1
source: hf://google/owlvit-base-patch32@cbc355fb364588351c5d51c7f74465e8e7ec6f72/model.safetensors
sha256: 4dbe0399f0b7d7c8dddf1535a98769cc30743bebc877aea681998c8d984ce52b
tokenizer_sha256:
  vocab.json: e089ad92ba36837a0d31433e555c8f45fe601ab5c221d4f607ded32d9f7a4349
  merges.txt: 9fd691f7c8039210e0fced15865466c65820d09b63988b0174bfe25de299051a
family: owlvit
input_size:
  width: 768
  height: 768
