"""What the emulator refuses to do."""


class UnsupportedPTX(NotImplementedError):
    """The PTX uses something that the emulator does not model."""


class LaunchError(RuntimeError):
    """The driver would refuse this launch, or would hand the kernel garbage."""


class KernelFault(RuntimeError):
    """A running kernel did something whose result is undefined on a GPU."""
