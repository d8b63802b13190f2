// What a C++ custom op needs. Compile with `abele build-op SOURCE -o LIBRARY`.
// It uses only PyTorch's stable interface, so a library goes on working with later releases.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <tuple>

// Registers `function` as the library loads. `schema` is the op's name and its PyTorch signature.
#define ABELE_OP(domain, schema, function)                 \
  static const bool C10_CONCATENATE(abele_op_, __COUNTER__) = \
      abele::detail::define(domain, schema, TORCH_BOX(&function))

namespace abele {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// Stops the op with an error that Python sees, unless `condition` holds.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::runtime_error(message);
}

// The elements of `tensor`, in row-major order. `T` must be their type.
template <class T>
T* data(const Tensor& tensor) {
  require(tensor.is_cpu() && tensor.is_contiguous(), "abele::data needs a contiguous CPU tensor");
  return tensor.mutable_data_ptr<T>();
}

namespace detail {

template <class T, class Function, class... Tensors>
Tensor map_as(ScalarType type, Function function, const Tensors&... tensors) {
  auto loop = [&](const Tensor& first, const auto&... rest) {
    Tensor result = torch::stable::empty_like(first);
    [&](T* out, int64_t count, const auto*... in) {
      for (int64_t i = 0; i < count; ++i) out[i] = function(in[i]...);
    }(data<T>(result), first.numel(), data<T>(first), data<T>(rest)...);
    return result;
  };
  return loop(torch::stable::contiguous(torch::stable::to(tensors, type))...);
}

inline bool define(std::string domain, const std::string& schema,
                   void (*function)(StableIValue*, uint64_t, uint64_t)) {
  using Library = torch::stable::detail::StableLibrary;
  std::replace_if(domain.begin(), domain.end(), [](unsigned char c) { return !isalnum(c); }, '_');
  std::string name = schema.substr(0, schema.find_first_of(" ("));
  // An exception would end the process here. The registrations last as long as the process does.
  try {
    auto library = [&](Library::Kind kind, const char* key) {
      return new Library(kind, domain.c_str(), key, __FILE__, __LINE__);
    };
    library(Library::Kind::FRAGMENT, nullptr)->def(schema.c_str());
    library(Library::Kind::IMPL, "CPU")->impl(name.c_str(), function);
    return true;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "The custom op %s::%s was not registered: %s\n", domain.c_str(),
                 name.c_str(), error.what());
    return false;
  }
}

}  // namespace detail

// `function` of each element of tensors of one shape. The result has the dtype of the first.
// The function receives doubles if that is float64, and floats for any other floating-point dtype.
template <class Function, class... Tensors>
Tensor map(Function function, const Tensor& first, const Tensors&... rest) {
  require((first.sizes().equals(rest.sizes()) && ...), "abele::map needs tensors of one shape");
  ScalarType type = first.scalar_type();
  if (type == ScalarType::Double) return detail::map_as<double>(type, function, first, rest...);
  require(type == ScalarType::Float || type == ScalarType::Half || type == ScalarType::BFloat16,
          "abele::map needs floating-point tensors");
  return torch::stable::to(detail::map_as<float>(ScalarType::Float, function, first, rest...), type);
}

}  // namespace
}  // namespace abele
