version: 1
defaults:
  model: squares.yaml
  backend: cpu
  score: 0.4
bags:
  - name: dock
    bag: pictures
    golden: golden
    max_missing: 0
  - name: crates only
    bag: pictures
    golden: golden
    classes: [crate]
