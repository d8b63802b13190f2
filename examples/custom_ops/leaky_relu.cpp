// com.acme LeakyRelu: x where it is positive, and alpha * x elsewhere.
//
//     abele build-op examples/custom_ops/leaky_relu.cpp -o libleaky_relu.so
#include <abele/op.h>

using abele::Tensor;

// An attribute is an argument that is not a tensor. The schema's `float` is a C++ double.
static Tensor leaky_relu(Tensor x, double alpha) {
  return abele::map([=](auto x) { return x > 0 ? x : alpha * x; }, x);
}

static Tensor leaky_relu_grad(Tensor x, Tensor d_y, double alpha) {
  return abele::map([=](auto x, auto d_y) { return x > 0 ? d_y : alpha * d_y; }, x, d_y);
}

ABELE_OP("com.acme", "LeakyRelu(Tensor x, float alpha=0.01) -> Tensor", leaky_relu);
ABELE_OP("com.acme", "LeakyReluGrad(Tensor x, Tensor d_y, float alpha=0.01) -> Tensor",
         leaky_relu_grad);
