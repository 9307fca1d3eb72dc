name: adamw
lr: 0.001
weight_decay: 0.01
