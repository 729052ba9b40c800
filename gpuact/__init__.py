"""Neural-network activations for NumPy and CuPy arrays: forward, backward, in place and fused."""

from gpuact.kernels.float_mode import default_float_mode

with default_float_mode():  # importing parses and works out the kernels' constants
    from gpuact import stored  # noqa: F401 (lets pickle find what stored ops refer to)
    from gpuact.checking import check
    from gpuact.kernels.cpu.threads import get_num_threads, set_num_threads
    from gpuact.ops.activations import activations
    from gpuact.ops.custom import activation
    from gpuact.ops.dense import dense, relu_layer
    from gpuact.ops.fused import bias_act, gated, geglu, glu, prelu, reglu, swiglu
    from gpuact.ops.gradient import grad
    from gpuact.ops.loss import cross_entropy
    from gpuact.ops.names import get
    from gpuact.ops.op import Activation, Op
    from gpuact.ops.softmax import log_softmax, logsumexp, softmax
    from gpuact.plotting import plot
    from gpuact.runtime.task import Pullback

celu = activations["celu"]
cube = activations["cube"]
elu = activations["elu"]
gelu = activations["gelu"]
hardshrink = activations["hardshrink"]
hardsigmoid = activations["hardsigmoid"]
hardswish = activations["hardswish"]
hardtanh = activations["hardtanh"]
identity = activations["identity"]
leaky_relu = activations["leaky_relu"]
log_sigmoid = activations["log_sigmoid"]
mish = activations["mish"]
rational_tanh = activations["rational_tanh"]
rectified_tanh = activations["rectified_tanh"]
relu = activations["relu"]
relu6 = activations["relu6"]
selu = activations["selu"]
sigmoid = activations["sigmoid"]
silu = activations["silu"]
softplus = activations["softplus"]
softshrink = activations["softshrink"]
softsign = activations["softsign"]
squared_relu = activations["squared_relu"]
tanh = activations["tanh"]
thresholded_relu = activations["thresholded_relu"]

__all__ = [
    "Activation",
    "Op",
    "Pullback",
    "activation",
    "activations",
    "bias_act",
    "celu",
    "check",
    "cross_entropy",
    "cube",
    "dense",
    "elu",
    "gated",
    "geglu",
    "gelu",
    "get",
    "get_num_threads",
    "glu",
    "grad",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "identity",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "mish",
    "plot",
    "prelu",
    "rational_tanh",
    "rectified_tanh",
    "reglu",
    "relu",
    "relu6",
    "relu_layer",
    "selu",
    "set_num_threads",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softshrink",
    "softsign",
    "squared_relu",
    "swiglu",
    "tanh",
    "thresholded_relu",
]
