"""Every private interface of torch, Ray, MLflow and CPython that the package uses, each with its reason."""
