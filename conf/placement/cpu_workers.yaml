name: cpu_workers
