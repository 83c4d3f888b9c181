// From tensors to the pointers that kernels take. The Python layer explains mistakes to users; the
// checks here only make sure that no call, however wrong, reaches memory it should not.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <exception>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "math/core.h"
#include "ops/register.h"

namespace groupdis {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

template <class T>
int32_t dtype_code() {
  if constexpr (std::is_same_v<T, float>) return aoti_torch_dtype_float32();
  if constexpr (std::is_same_v<T, double>) return aoti_torch_dtype_float64();
  if constexpr (std::is_base_of_v<BFloat16, T>) return aoti_torch_dtype_bfloat16();
  if constexpr (std::is_same_v<T, Half>) return aoti_torch_dtype_float16();
  if constexpr (std::is_same_v<T, int64_t>) return aoti_torch_dtype_int64();
  if constexpr (std::is_same_v<T, uint8_t>) return aoti_torch_dtype_uint8();
}

template <class T>
bool holds(const Tensor& tensor) {
  int32_t code;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  return code == dtype_code<T>();
}

// Calls body(T{}) with the tensor's element type, which must be float32 or float64.
template <class Body>
auto with_wide_type(const Tensor& tensor, const Body& body) {
  if (holds<float>(tensor)) return body(float{});
  STD_TORCH_CHECK(holds<double>(tensor), "groupdis: unsupported dtype");
  return body(double{});
}

// The same for any float type.
template <class Body>
auto with_float_type(const Tensor& tensor, const Body& body) {
  if (holds<BFloat16>(tensor)) return body(BFloat16{});
  if (holds<Half>(tensor)) return body(Half{});
  return with_wide_type(tensor, body);
}

template <class Body>
void with_flag(bool flag, const Body& body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

// One call of an op. It lives on the first operand's device and owns the copies and scratch space
// that the call's kernels read.
class Call : public Launcher {
 public:
  explicit Call(const Tensor& first) : Launcher(first), device_(device_of(first)) {}

  ~Call() noexcept(false) {
    if (std::uncaught_exceptions() == exceptions_) flush();
  }

  template <class T>
  Tensor empty(Sizes sizes, Sizes strides) const {
    AtenTensorHandle handle;
    TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(),
                                                    dtype_code<T>(), device_.first, device_.second,
                                                    &handle));
    const Tensor tensor(handle);
    prepare(tensor, tensor.numel() * sizeof(T));
    return tensor;
  }

  template <class T>
  Tensor empty(Sizes sizes) const {
    std::vector<int64_t> strides(sizes.size());
    for (int64_t i = sizes.size(), stride = 1; i-- > 0; stride *= greater(sizes[i], 1)) {
      strides[i] = stride;
    }
    return empty<T>(sizes, strides);
  }

  template <class T>
  Matrix<T> scratch(int64_t rows, int64_t width) {
    if (rows == 0) return {};
    if (void* room = spare_room(rows * width * sizeof(T))) return {static_cast<T*>(room), width};
    return {static_cast<T*>(keep(empty<T>({rows, width})).data_ptr()), width};
  }

  // The elements of a tensor that fills its memory without gaps, in the order they lie there.
  template <class T>
  T* dense(const Tensor& tensor, int64_t count) const {
    STD_TORCH_CHECK(tensor.numel() == count && is_dense(tensor), "groupdis: wrong size or layout");
    return pointer<T>(tensor);
  }

  // The elements of any tensor in row-major order, copied if need be.
  template <class T>
  const T* flat(const Tensor& tensor, int64_t count) {
    return dense<const T>(tensor.is_contiguous() ? tensor : contiguous(tensor), count);
  }

  template <class T>
  const T* flat(const MaybeTensor& tensor, int64_t count) {
    return tensor ? flat<T>(*tensor, count) : nullptr;
  }

  // Slices of columns and expanded rows are read in place; other layouts are copied. A vector is
  // one column, or else the one row that all rows have.
  template <class T>
  Matrix<const T> input(const Tensor& tensor, int64_t rows, int64_t width) {
    const Sizes sizes = tensor.sizes();
    const bool is_column = width == 1 && sizes.equals({rows});
    if (!is_column && sizes.equals({width})) return {flat<T>(tensor, width), 0};
    STD_TORCH_CHECK(is_column || sizes.equals({rows, width}), "groupdis: wrong shape");
    const Sizes strides = tensor.strides();
    if (width == 1 || strides[1] == 1) return {pointer<const T>(tensor), strides[0]};
    if (rows > 1 && strides[0] == 0) {  // the gradient of a sum, for one
      Tensor whole = tensor;
      return {pointer<const T>(contiguous(torch::stable::narrow(whole, 0, 0, 1))), 0};
    }
    return {pointer<const T>(contiguous(tensor)), width};
  }

  template <class T>
  Matrix<const T> input(const MaybeTensor& tensor, int64_t rows, int64_t width) {
    return tensor ? input<T>(*tensor, rows, width) : Matrix<const T>{};
  }

  const Tensor& keep(Tensor tensor) { return kept_.emplace_back(std::move(tensor)); }

  static bool is_dense(const Tensor& tensor) {
    if (tensor.is_contiguous()) return true;
    const Sizes sizes = tensor.sizes(), strides = tensor.strides();
    int64_t covered = 1;
    for (size_t pass = 0; pass < sizes.size(); ++pass) {
      for (size_t i = 0; i < sizes.size(); ++i) {
        if (sizes[i] > 1 && strides[i] == covered) covered *= sizes[i];
      }
    }
    return covered == tensor.numel();
  }

 private:
  static std::pair<int32_t, int32_t> device_of(const Tensor& tensor) {
    int32_t type;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
    return {type, tensor.is_cpu() ? -1 : tensor.get_device_index()};
  }

  template <class T>
  T* pointer(const Tensor& tensor) const {
    STD_TORCH_CHECK(holds<std::remove_const_t<T>>(tensor) && device_of(tensor) == device_,
                    "groupdis: wrong dtype or device");
    if constexpr (std::is_const_v<T>) {
      return static_cast<T*>(tensor.const_data_ptr());
    } else {
      return static_cast<T*>(tensor.mutable_data_ptr());
    }
  }

  const Tensor& contiguous(const Tensor& tensor) {
    flush();  // as before any op of PyTorch's, which would overtake the kernels that wait
    return keep(torch::stable::contiguous(tensor));
  }

  std::pair<int32_t, int32_t> device_;
  std::vector<Tensor> kept_;
  int exceptions_ = std::uncaught_exceptions();
};

// A new (rows, width) tensor with its pointer. One that is not wanted has no rows and is null.
template <class T>
struct Output : Matrix<T> {
  Tensor tensor;

  Output(const Call& call, int64_t rows, int64_t width, bool wanted = true)
      : tensor(call.empty<T>({wanted ? rows : 0, width}, {greater(width, 1), 1})) {
    this->data = wanted ? static_cast<T*>(tensor.data_ptr()) : nullptr;
    this->stride = width;
  }
};

// Appends a new tensor of one number to `results`, and returns its address.
template <class A>
A* new_scalar(const Call& call, std::vector<Tensor>& results) {
  return static_cast<A*>(results.emplace_back(call.empty<A>({})).data_ptr());
}

// The same for a matrix, which is null unless `wanted`.
template <class T>
Matrix<T> new_matrix(const Call& call, std::vector<Tensor>& results, int64_t rows, int64_t width,
                     bool wanted = true) {
  if (!wanted) return {};
  const Output<T> out(call, rows, width);
  results.push_back(out.tensor);
  return out;
}

inline std::pair<int64_t, int64_t> matrix_shape(const Tensor& tensor) {
  const Sizes sizes = tensor.sizes();
  STD_TORCH_CHECK(sizes.size() == 2, "groupdis: expected a matrix");
  return {sizes[0], sizes[1]};
}

}  // namespace groupdis
