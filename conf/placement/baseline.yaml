name: baseline
