"""Which kernels this process can use."""


def available_kernels() -> list[str]:
    return ["torch"]
