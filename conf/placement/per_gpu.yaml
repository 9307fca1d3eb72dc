name: per_gpu
