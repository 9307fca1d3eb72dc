"""Every private interface of torch, Ray and CPython that the package uses, each with its reason."""
