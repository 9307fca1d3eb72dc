name: mse
