// The bookkeeping of a loop: arithmetic on its counters, and picking rows by them. With these a body needs no Python.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "kernel.h"
#include "python/bindings.h"
#include "select/select.h"

namespace nb = nanobind;

namespace stridewise {
namespace {

// Types are NumPy's letters for bool, int32, int64, float32 and float64. Only a result may be a float.
Index bytes_of(char type) {
  require(std::string_view("?ilfd").find(type) != std::string_view::npos, "the type is unknown");
  return type == '?' ? 1 : type == 'i' || type == 'f' ? 4 : 8;
}

Index load(const void* array, char type, Index at) {
  if (type == '?') return static_cast<const std::uint8_t*>(array)[at] != 0;
  return type == 'i' ? static_cast<const std::int32_t*>(array)[at] : static_cast<const Index*>(array)[at];
}

void store(void* array, char type, Index at, Index value) {
  switch (type) {
    case '?': static_cast<std::uint8_t*>(array)[at] = value != 0; break;
    case 'i': static_cast<std::int32_t*>(array)[at] = std::int32_t(value); break;
    case 'l': static_cast<Index*>(array)[at] = value; break;
    case 'f': static_cast<float*>(array)[at] = float(value); break;
    default: static_cast<double*>(array)[at] = double(value);
  }
}

using Unsigned = std::uint64_t;  // Overflow wraps, as in NumPy.

Index remainder(Index a, Index b) {
  const Index rest = b == 0 || b == -1 ? 0 : a % b;
  return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

Index floor_divide(Index a, Index b) {
  if (b == 0 || b == -1) return Index(Unsigned(a) * Unsigned(b));
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

using IntegerFunction = Index (*)(const Index*);

const std::map<std::string, IntegerFunction> kFunctions = {
    {"cast", [](const Index* x) { return x[0]; }},
    {"add", [](const Index* x) { return Index(Unsigned(x[0]) + Unsigned(x[1])); }},
    {"subtract", [](const Index* x) { return Index(Unsigned(x[0]) - Unsigned(x[1])); }},
    {"multiply", [](const Index* x) { return Index(Unsigned(x[0]) * Unsigned(x[1])); }},
    {"floor_divide", [](const Index* x) { return floor_divide(x[0], x[1]); }},
    {"remainder", [](const Index* x) { return remainder(x[0], x[1]); }},
    {"negative", [](const Index* x) { return Index(-Unsigned(x[0])); }},
    {"logical_not", [](const Index* x) -> Index { return !x[0]; }},
    {"logical_and", [](const Index* x) -> Index { return x[0] && x[1]; }},
    {"logical_or", [](const Index* x) -> Index { return x[0] || x[1]; }},
    {"minimum", [](const Index* x) { return std::min(x[0], x[1]); }},
    {"maximum", [](const Index* x) { return std::max(x[0], x[1]); }},
    {"less", [](const Index* x) -> Index { return x[0] < x[1]; }},
    {"less_equal", [](const Index* x) -> Index { return x[0] <= x[1]; }},
    {"greater", [](const Index* x) -> Index { return x[0] > x[1]; }},
    {"greater_equal", [](const Index* x) -> Index { return x[0] >= x[1]; }},
    {"equal", [](const Index* x) -> Index { return x[0] == x[1]; }},
    {"not_equal", [](const Index* x) -> Index { return x[0] != x[1]; }},
    {"where", [](const Index* x) { return x[0] ? x[1] : x[2]; }},
};

// `types` and `counts` are the operands' and then the result's. An operand has one element, or as many as the result.
class IntegerKernel final : public Kernel {
 public:
  IntegerKernel(IntegerFunction function, std::string types, std::vector<Index> counts)
      : function_(function), types_(std::move(types)), counts_(std::move(counts)) {
    require(types_.size() == counts_.size() && types_.size() >= 2 && types_.size() <= 4, "there are 1 to 3 operands");
    algorithm = "integers";
    for (std::size_t k = 0; k + 1 < types_.size(); ++k) {
      require(types_[k] != 'f' && types_[k] != 'd', "an operand is a float");
      require(counts_[k] == 1 || counts_[k] == counts_.back(), "an operand has another size");
      input_bytes.push_back(counts_[k] * bytes_of(types_[k]));
    }
    output_bytes = {counts_.back() * bytes_of(types_.back())};
  }

  void run(void* const* buffers) const override {
    const std::size_t operands = input_bytes.size();
    for (Index at = 0; at < counts_.back(); ++at) {
      Index values[3] = {};
      for (std::size_t k = 0; k < operands; ++k) values[k] = load(buffers[k], types_[k], counts_[k] == 1 ? 0 : at);
      store(buffers[operands], types_.back(), at, function_(values));
    }
  }

 private:
  IntegerFunction function_;
  std::string types_;
  std::vector<Index> counts_;
};

// (x [outer][rows][row_bytes], indices [count]) -> [outer][count][row_bytes]
class TakeKernel final : public Kernel {
 public:
  TakeKernel(Index outer, Index rows, Index row_bytes, char type, Index count, bool from_end)
      : outer_(outer), rows_(rows), row_bytes_(row_bytes), count_(count), type_(type), from_end_(from_end) {
    require(std::min({outer, rows, row_bytes, count}) >= 0 && (type == 'i' || type == 'l'), "a size or type is wrong");
    algorithm = "take";
    input_bytes = {outer * rows * row_bytes, count * bytes_of(type)}, output_bytes = {outer * count * row_bytes};
  }

  void run(void* const* buffers) const override {
    for (Index k = 0; k < count_; ++k) {
      const Index index = load(buffers[1], type_, k), row = index < 0 && from_end_ ? index + rows_ : index;
      if (row < 0 || row >= rows_)
        throw OutOfRange("gather: index " + std::to_string(index) + " is out of range for an axis of size " +
                         std::to_string(rows_));
      for (Index block = 0; block < outer_; ++block)
        std::memcpy(static_cast<char*>(buffers[2]) + (block * count_ + k) * row_bytes_,
                    static_cast<const char*>(buffers[0]) + (block * rows_ + row) * row_bytes_, row_bytes_);
    }
  }

 private:
  Index outer_, rows_, row_bytes_, count_;
  char type_;
  bool from_end_;
};

}  // namespace

void bind_scalars(nb::module_& module) {
  module.def("plan_integers", [](const std::string& function, std::string types, std::vector<Index> counts) -> KernelPtr {
    const auto found = kFunctions.find(function);
    return found == kFunctions.end() ? nullptr : std::make_shared<IntegerKernel>(found->second, types, counts);
  });
  module.def("plan_take", [](Index outer, Index rows, Index row_bytes, char type, Index count, bool from_end) -> KernelPtr {
    return std::make_shared<TakeKernel>(outer, rows, row_bytes, type, count, from_end);
  });
}

}  // namespace stridewise
