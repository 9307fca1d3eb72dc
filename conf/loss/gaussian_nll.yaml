name: gaussian_nll
