"""Neural-network activations for NumPy and CuPy arrays: forward, backward, in place and fused."""

from gpuact.kernels.float_mode import default_float_mode

with default_float_mode():  # importing parses and works out the kernels' constants
    from gpuact.builtin import activations, log_softmax, softmax
    from gpuact.checking import check
    from gpuact.custom import activation
    from gpuact.elementwise import Activation
    from gpuact.kernels.cpu.threads import get_num_threads, set_num_threads
    from gpuact.layers import bias_act, dense, gated, geglu, glu, prelu, reglu, relu_layer, swiglu
    from gpuact.names import get
    from gpuact.op import Op
    from gpuact.plotting import plot
    from gpuact.pullback import Pullback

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
    "cube",
    "dense",
    "elu",
    "gated",
    "geglu",
    "gelu",
    "get",
    "get_num_threads",
    "glu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "identity",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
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
