"""The C++ kernels that generated programs call: kernels.h declares them."""
