// cuBLASLt's product on the CPU, column-major as NVIDIA's documents define it. It shares no
// declaration with the trainer, and refuses what they do not list as supported.

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "recommender/cuda/double.h"

using namespace gpu_double;

namespace {

constexpr int kFloat32 = 0;
constexpr int kBfloat16 = 14;
constexpr int kFastTf32 = 77;
constexpr int kNotSupported = 15;
constexpr std::uint64_t kChosen = 0xA190;

/// Each is {its size, its value}.
using Attributes = std::map<int, std::pair<std::size_t, std::uint64_t>>;

int set(Attributes& attributes, int attribute, const void* value, std::size_t bytes) {
  const auto found = attributes.find(attribute);
  if (found == attributes.end() || found->second.first != bytes) refuse("an attribute is wrong");
  std::memcpy(&found->second.second, value, bytes);
  return 0;
}

struct Layout {
  [[nodiscard]] std::size_t batch() const { return attributes.at(5).second; }
  [[nodiscard]] std::size_t step() const { return attributes.at(6).second; }
  [[nodiscard]] std::size_t element_bytes() const { return type == kFloat32 ? 4 : 2; }

  int type;
  std::size_t rows;
  std::size_t columns;
  std::size_t leading;
  Attributes attributes{{5, {4, 1}}, {6, {8, 0}}};
};

struct Operation {
  [[nodiscard]] bool transposes(int factor) const { return attributes.at(3 + factor).second == 1; }
  [[nodiscard]] bool has_relu() const { return (attributes.at(7).second & 2) != 0; }
  [[nodiscard]] bool has_bias() const { return (attributes.at(7).second & 4) != 0; }
  [[nodiscard]] const void* bias() const { return std::bit_cast<void*>(attributes.at(8).second); }

  int compute;
  Attributes attributes{{3, {4, 0}}, {4, {4, 0}}, {7, {4, 1}}, {8, {8, 0}}};
};

struct Preference {
  Attributes attributes{{1, {8, 0}},   {3, {4, 7}},   {5, {4, 256}},
                        {6, {4, 256}}, {7, {4, 256}}, {8, {4, 256}}};
};

/// To the nearest value with so many fewer bits, and to even on a tie.
float drop_bits(float value, int count) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (value != value) return value;
  return std::bit_cast<float>((bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >>
                              count << count);
}

/// One matrix of a batch.
class View {
 public:
  View(const void* address, const Layout& layout, std::size_t member)
      : data_(reach(static_cast<std::byte*>(const_cast<void*>(address)) +
                        member * layout.step() * layout.element_bytes(),
                    16)),
        leading_(layout.leading),
        bytes_(layout.element_bytes()) {}

  [[nodiscard]] float get(std::size_t row, std::size_t column) const {
    std::uint32_t bits = 0;
    std::memcpy(&bits, data_ + (column * leading_ + row) * bytes_, bytes_);
    return std::bit_cast<float>(bytes_ == 4 ? bits : bits << 16);
  }
  void put(std::size_t row, std::size_t column, float value) const {
    const std::uint32_t bits = bytes_ == 4
                                   ? std::bit_cast<std::uint32_t>(value)
                                   : std::bit_cast<std::uint32_t>(drop_bits(value, 16)) >> 16;
    std::memcpy(data_ + (column * leading_ + row) * bytes_, &bits, bytes_);
  }

 private:
  std::byte* data_;
  std::size_t leading_;
  std::size_t bytes_;
};

struct Call {
  /// A factor, with the terms of each of its `count` vectors side by side.
  [[nodiscard]] std::vector<float> vectors(const View& view, bool in_columns,
                                           std::size_t count) const {
    std::vector<float> values;
    for (std::size_t index = 0; index < count; ++index) {
      for (std::size_t term = 0; term < terms(); ++term) {
        const float value = in_columns ? view.get(term, index) : view.get(index, term);
        values.push_back(rounds_to_tf32 ? drop_bits(value, 13) : value);
      }
    }
    return values;
  }
  [[nodiscard]] std::size_t terms() const { return operation.transposes(0) ? a.rows : a.columns; }

  void run(std::size_t member) const {
    const auto left = vectors({a_data, a, member}, operation.transposes(0), d.rows);
    const auto right = vectors({b_data, b, member}, !operation.transposes(1), d.columns);
    const View old(c_data, d, member);
    const View result(d_data, d, member);
    const std::size_t count = terms();
    const bool has_bias = operation.has_bias();
    const View bias(has_bias ? operation.bias() : d_data, d, 0);
    for (std::size_t column = 0; column < d.columns; ++column) {
      for (std::size_t row = 0; row < d.rows; ++row) {
        float sum = 0;
        for (std::size_t i = 0; i < count; ++i)
          sum += left[row * count + i] * right[column * count + i];
        sum *= alpha;
        if (beta != 0) sum += beta * old.get(row, column);
        if (has_bias) sum += bias.get(row, 0);
        result.put(row, column, has_relu ? std::max(sum, 0.0f) : sum);
      }
    }
  }

  Operation operation;
  Layout a, b, d;
  const void *a_data, *b_data, *c_data, *d_data;
  float alpha, beta;
  bool has_relu;
  bool rounds_to_tf32;
};

bool is_supported(const Operation& operation, const Layout& a, const Layout& b, const Layout& d) {
  const auto shape = [&](const Layout& layout, int factor) {
    return operation.transposes(factor) ? std::pair(layout.columns, layout.rows)
                                        : std::pair(layout.rows, layout.columns);
  };
  const auto [rows, terms] = shape(a, 0);
  const bool fits = rows == d.rows && shape(b, 1) == std::pair(terms, d.columns) &&
                    a.batch() == d.batch() && b.batch() == d.batch() && d.batch() < 65536;
  const bool types_suit = a.type == b.type && (d.type == a.type || d.type == kFloat32) &&
                          (operation.compute != kFastTf32 || a.type == kFloat32) &&
                          (!operation.has_bias() || d.type == a.type);
  return fits && types_suit;
}

}  // namespace

GPU_DOUBLE_API int cublasLtCreate(char** handle) {
  *handle = new char;
  return 0;
}

GPU_DOUBLE_API int cublasLtDestroy(const char* handle) {
  delete handle;
  return 0;
}

GPU_DOUBLE_API int cublasLtMatmulDescCreate(Operation** operation, int compute, int scale_type) {
  if (scale_type != kFloat32) refuse("the scales are not float32");
  *operation = new Operation{compute};
  return 0;
}

GPU_DOUBLE_API int cublasLtMatmulDescSetAttribute(Operation* operation, int attribute,
                                                  const void* value, std::size_t bytes) {
  return set(operation->attributes, attribute, value, bytes);
}

GPU_DOUBLE_API int cublasLtMatmulDescDestroy(Operation* operation) {
  delete operation;
  return 0;
}

GPU_DOUBLE_API int cublasLtMatrixLayoutCreate(Layout** layout, int type, std::uint64_t rows,
                                              std::uint64_t columns, std::int64_t leading) {
  *layout = new Layout{type, rows, columns, static_cast<std::size_t>(leading)};
  if (type != kFloat32 && type != kBfloat16) refuse("a matrix has an unknown type");
  if (rows == 0 || columns == 0 || (*layout)->leading < rows) refuse("a matrix has a wrong shape");
  if (leading * (*layout)->element_bytes() % 16 != 0) refuse("a matrix has misaligned columns");
  return 0;
}

GPU_DOUBLE_API int cublasLtMatrixLayoutSetAttribute(Layout* layout, int attribute,
                                                    const void* value, std::size_t bytes) {
  return set(layout->attributes, attribute, value, bytes);
}

GPU_DOUBLE_API int cublasLtMatrixLayoutDestroy(Layout* layout) {
  delete layout;
  return 0;
}

GPU_DOUBLE_API int cublasLtMatmulPreferenceCreate(Preference** preference) {
  *preference = new Preference;
  return 0;
}

GPU_DOUBLE_API int cublasLtMatmulPreferenceSetAttribute(Preference* preference, int attribute,
                                                        const void* value, std::size_t bytes) {
  return set(preference->attributes, attribute, value, bytes);
}

GPU_DOUBLE_API int cublasLtMatmulPreferenceDestroy(Preference* preference) {
  delete preference;
  return 0;
}

GPU_DOUBLE_API int cublasLtMatmulAlgoGetHeuristic(void* /*handle*/, const Operation* operation,
                                                  const Layout* a, const Layout* b,
                                                  const Layout* /*c*/, const Layout* d,
                                                  const Preference* preference, int /*wanted*/,
                                                  std::uint64_t* results, int* found) {
  for (const int alignment : {5, 6, 7, 8}) {
    if (preference->attributes.at(alignment).second > 16) refuse("more alignment is promised");
  }
  *found = is_supported(*operation, *a, *b, *d) ? 1 : 0;
  *results = kChosen;
  return *found == 1 ? 0 : kNotSupported;
}

GPU_DOUBLE_API int cublasLtMatmul(void* /*handle*/, const Operation* operation, const float* alpha,
                                  const void* a_data, const Layout* a, const void* b_data,
                                  const Layout* b, const float* beta, const void* c_data,
                                  const Layout* /*c*/, void* d_data, const Layout* d,
                                  const std::uint64_t* algorithm, void* workspace,
                                  std::size_t /*workspace_bytes*/, void* stream) {
  if (*algorithm != kChosen) refuse("the algorithm is not the chosen one");
  reach(workspace, 16);
  const Call call{
      *operation,
      *a,
      *b,
      *d,
      a_data,
      b_data,
      c_data,
      d_data,
      *alpha,
      has_fault("beta") ? 0 : *beta,
      operation->has_relu() && !has_fault("relu"),
      operation->compute == kFastTf32 && gpu_double_variable("NVIDIA_TF32_OVERRIDE") != "0"};
  gpu_double_launch(stream, [call] {
    for (std::size_t member = 0; member < call.d.batch(); ++member) call.run(member);
  });
  return 0;
}
