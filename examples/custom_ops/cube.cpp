// com.acme Cube: from x and bias, the two results x^3 + bias and x^3.
//
//     abele build-op examples/custom_ops/cube.cpp -o libcube.so
#include <abele/op.h>

using abele::Tensor;

static std::tuple<Tensor, Tensor> cube(Tensor x, Tensor bias) {
  Tensor cubed = abele::map([](auto x) { return x * x * x; }, x);
  return {abele::map([](auto cubed, auto bias) { return cubed + bias; }, cubed, bias), cubed};
}

// A gradient op takes the inputs, then the gradient of each result, and returns that of each input.
static std::tuple<Tensor, Tensor> cube_grad(Tensor x, Tensor bias, Tensor d_sum, Tensor d_cubed) {
  auto slope = [](auto x, auto d_sum, auto d_cubed) { return 3 * x * x * (d_sum + d_cubed); };
  return {abele::map(slope, x, d_sum, d_cubed),
          abele::map([](auto, auto d_sum) { return d_sum; }, bias, d_sum)};
}

ABELE_OP("com.acme", "Cube(Tensor x, Tensor bias) -> (Tensor, Tensor)", cube);
ABELE_OP("com.acme",
         "CubeGrad(Tensor x, Tensor bias, Tensor d_sum, Tensor d_cubed) -> (Tensor, Tensor)",
         cube_grad);
