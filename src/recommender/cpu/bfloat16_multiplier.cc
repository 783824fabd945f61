// Products in bfloat16, by oneDNN, which has kernels for AVX512-BF16 and AMX.

#include <algorithm>
#include <array>
#include <map>
#include <oneapi/dnnl/dnnl.hpp>
#include <unordered_map>

#include "kernels/kernels.h"
#include "recommender/cpu/multiplier.h"

// From omp.h, which is private to each compiler, and so is missing for some tools.
extern "C" void omp_set_num_threads(int threads);

namespace roundel::recommender {
namespace {

using DataType = dnnl::memory::data_type;

/// A factor without padding. If `transposed`, its memory holds [columns, rows].
struct Factor {
  const void* data;
  std::size_t rows;
  std::size_t columns;
  bool transposed;
};

class Bfloat16Multiplier final : public Multiplier {
 public:
  explicit Bfloat16Multiplier(bool emulated) : emulated_(emulated) {}

  void prepare(const Matrix& kernel, std::size_t first_row, std::size_t rows,
               float* prepared) override {
    narrow(kernel.row_range(first_row, rows),
           reinterpret_cast<std::byte*>(prepared) + first_row * kernel.columns * element_bytes());
  }

  void forward(const Matrix& x, const float* prepared, const Matrix& y,
               const Epilogue& epilogue) override {
    multiply({narrowed(x, left_), x.rows, x.columns, false},
             {prepared, x.columns, y.columns, false}, y, epilogue);
  }

  void backward(const Matrix& dy, const float* prepared, const Matrix& dx,
                const Epilogue& epilogue) override {
    multiply({narrowed(dy, left_), dy.rows, dy.columns, false},
             {prepared, dy.columns, dx.columns, true}, dx, epilogue);
  }

  void weight_gradient(const Matrix& x, const Matrix& dy, const Matrix& dk, float* db,
                       bool accumulate) override {
    multiply({narrowed(x, left_), x.columns, x.rows, true},
             {narrowed(dy, right_), dy.rows, dy.columns, false}, dk, {.accumulate = accumulate});
    if (db == nullptr) return;
    if (!accumulate) std::fill_n(db, dy.columns, 0.0f);
    for (std::size_t row = 0; row < dy.rows; ++row) {
      for (std::size_t i = 0; i < dy.columns; ++i) db[i] += dy.row(row)[i];
    }
  }

 private:
  struct Product {
    dnnl::matmul primitive;
    std::unordered_map<int, dnnl::memory> arguments;
  };

  [[nodiscard]] std::size_t element_bytes() const { return emulated_ ? 4 : 2; }

  void narrow(const Matrix& matrix, std::byte* to) {
    auto* rounded = reinterpret_cast<std::byte*>(row_.reserve(matrix.columns));
    for (std::size_t row = 0; row < matrix.rows; ++row, to += matrix.columns * element_bytes()) {
      kernels::convert(DType::kFloat32, reinterpret_cast<const std::byte*>(matrix.row(row)),
                       DType::kBfloat16, emulated_ ? rounded : to, matrix.columns);
      if (emulated_) {
        kernels::convert(DType::kBfloat16, rounded, DType::kFloat32, to, matrix.columns);
      }
    }
  }

  const void* narrowed(const Matrix& matrix, Buffer& scratch) {
    narrow(matrix, reinterpret_cast<std::byte*>(scratch.reserve(matrix.rows * matrix.columns)));
    return scratch.data();
  }

  static dnnl::memory::desc describe(const Factor& factor, DataType type) {
    using Tag = dnnl::memory::format_tag;
    return {{static_cast<dnnl::memory::dim>(factor.rows),
             static_cast<dnnl::memory::dim>(factor.columns)},
            type,
            factor.transposed ? Tag::ba : Tag::ab};
  }

  Product& product_for(const Factor& a, const Factor& b) {
    const std::array key{a.rows, a.columns, b.columns, static_cast<std::size_t>(a.transposed),
                         static_cast<std::size_t>(b.transposed)};
    if (const auto found = products_.find(key); found != products_.end()) return found->second;
    // The pool's threads are the parallelism. This setting belongs to the calling thread.
    omp_set_num_threads(1);
    const DataType type = emulated_ ? DataType::f32 : DataType::bf16;
    const auto left = describe(a, type);
    const auto right = describe(b, type);
    const auto result = describe({nullptr, a.rows, b.columns, false}, DataType::f32);
#if DNNL_VERSION_MAJOR >= 3
    const dnnl::matmul::primitive_desc description(engine_, left, right, result);
#else
    const dnnl::matmul::primitive_desc description({left, right, result}, engine_);
#endif
    return products_[key] = {.primitive = dnnl::matmul(description),
                             .arguments = {{DNNL_ARG_SRC, {left, engine_, DNNL_MEMORY_NONE}},
                                           {DNNL_ARG_WEIGHTS, {right, engine_, DNNL_MEMORY_NONE}},
                                           {DNNL_ARG_DST, {result, engine_, DNNL_MEMORY_NONE}}}};
  }

  // oneDNN's fastest kernels want an output without padding, so the epilogue is also a copy.
  void multiply(const Factor& a, const Factor& b, const Matrix& c, const Epilogue& epilogue) {
    Product& product = product_for(a, b);
    float* sums = result_.reserve(c.rows * c.columns);
    product.arguments[DNNL_ARG_SRC].set_data_handle(const_cast<void*>(a.data));
    product.arguments[DNNL_ARG_WEIGHTS].set_data_handle(const_cast<void*>(b.data));
    product.arguments[DNNL_ARG_DST].set_data_handle(sums);
    product.primitive.execute(stream_, product.arguments);
    stream_.wait();
    for (std::size_t row = 0; row < c.rows; ++row, sums += c.columns) {
      finish(sums, c.row(row), c.columns, epilogue, row * c.stride);
    }
  }

  static void finish(const float* sums, float* out, std::size_t count, Epilogue epilogue,
                     std::size_t gate_offset) {
    for (std::size_t i = 0; i < count; ++i) {
      float sum = sums[i];
      if (epilogue.accumulate) sum += out[i];
      if (epilogue.bias != nullptr) sum += epilogue.bias[i];
      if (epilogue.relu) sum = sum < 0 ? 0 : sum;
      if (epilogue.gate != nullptr) sum = epilogue.gate[gate_offset + i] == 0 ? 0 : sum;
      out[i] = sum;
    }
  }

  bool emulated_;
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  std::map<std::array<std::size_t, 5>, Product> products_;
  Buffer left_;
  Buffer right_;
  Buffer result_;
  Buffer row_;
};

}  // namespace

bool has_bfloat16() {
  // Each level's bits include those of the levels that it extends.
  const auto wanted = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & wanted) == wanted;
}

std::unique_ptr<Multiplier> make_bfloat16_multiplier(bool emulated) {
  return std::make_unique<Bfloat16Multiplier>(emulated);
}

}  // namespace roundel::recommender
