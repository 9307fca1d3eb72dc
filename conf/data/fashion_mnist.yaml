name: fashion_mnist
