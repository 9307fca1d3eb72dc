name: rotated_digits
