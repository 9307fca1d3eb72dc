name: fractional
fraction: 0.25
