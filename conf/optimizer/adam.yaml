name: adam
lr: 0.001
