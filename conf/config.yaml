# `orchestrator train --help` lists every key with its default; docs/commands.md explains them.
defaults:
  - placement: auto
  - model: branches
  - data: digits
  - loss: auto
  - optimizer: adam
  - _self_

seed: 0
output_dir: null
resume: null

train:
  epochs: 20
  batch_size: 64
  checkpoint_every: 1000

tracking:
  uri: null

run: null
output: null
predict: {}
compare: {}

# Hydra's default folders, under outputs/ and multirun/, give way to ours.
hydra:
  job: {name: orchestrator}
  run: {dir: ""}
  sweep: {dir: "", subdir: ""}
