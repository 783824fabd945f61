// A general GEMM copies both factors into its own layout at every call, and leaves bias and ReLU to
// a further pass. Here a kernel is laid out once for each update, activations are read where they
// lie, and the epilogue runs in registers.
//
// A *packed* matrix is cut into *slabs* of at most kSlabRows rows, and each slab into *panels* of
// kTileColumns columns, which lie one after the other.

#include <algorithm>
#include <cstring>

#include "recommender/cpu/multiplier.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "recommender/cpu/float32_multiplier.cc"
#include <hwy/foreach_target.h>  // NOLINT(misc-header-include-cycle): how Highway dispatches.
#include "recommender/cpu/tile-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace roundel::recommender::HWY_NAMESPACE {
namespace {

/// So much of a slab stays in the second-level cache, which is 1 MiB or more beside AVX-512. The
/// taller a slab, the less often the sums leave the registers.
constexpr std::size_t kSlabRows = kLanes == 16 ? 512 : 256;
constexpr std::size_t kBlockColumns = 128;
/// A weight gradient keeps a slab of each factor there.
constexpr std::size_t kGradientSlabRows = 256;

/// Slabs are equally tall, so that none is too short to be efficient.
std::size_t slab_height(std::size_t rows, std::size_t most) {
  return round_up(divide_up(rows, divide_up(rows, most)), 4);
}

template <typename Float>
struct Packed {
  Packed(Float* values, std::size_t row_count, std::size_t columns)
      : data(values),
        rows(row_count),
        width(round_up(columns, kTileColumns)),
        height(slab_height(rows, kSlabRows)) {}

  /// `slab` is the first row of one.
  [[nodiscard]] std::size_t rows_of(std::size_t slab) const {
    return std::min(height, rows - slab);
  }
  [[nodiscard]] Float* panel(std::size_t slab, std::size_t column) const {
    return data + slab * width + column * rows_of(slab);
  }
  [[nodiscard]] Float* end() const { return data + rows * width; }

  Float* data;
  std::size_t rows;
  std::size_t width;
  std::size_t height;
};

/// Deals one row out to panels that lie `panel_stride` apart, and adds it to `sums` unless null.
HWY_INLINE void pack_row(const float* row, std::size_t columns, float* panels,
                         std::size_t panel_stride, float* sums) {
  const Floats d;
  for (std::size_t column = 0; column < columns; column += kLanes) {
    const auto values = hn::LoadU(d, row + column);
    hn::StoreU(values, d, panels + column / kTileColumns * panel_stride + column % kTileColumns);
    if (sums != nullptr) hn::StoreU(hn::Add(values, hn::LoadU(d, sums + column)), d, sums + column);
  }
}

/// Writes the transpose of `block`, which has at most kTileColumns rows, as one panel.
void transpose_into_panel(const Matrix& block, float* panel) {
  const std::size_t whole_rows = block.rows / 4 * 4;
  const std::size_t whole_columns = block.columns / 4 * 4;
  for (std::size_t column = 0; column < whole_columns; column += 4) {
    for (std::size_t row = 0; row < whole_rows; row += 4) {
      transpose_quad(block.row(row) + column, block.stride, panel + column * kTileColumns + row,
                     kTileColumns);
    }
  }
  for (std::size_t row = 0; row < block.rows; ++row) {
    for (std::size_t column = row < whole_rows ? whole_columns : 0; column < block.columns;
         ++column) {
      panel[column * kTileColumns + row] = block.row(row)[column];
    }
  }
}

void pack_kernel(const Matrix& kernel, std::size_t first, std::size_t count, float* prepared) {
  const std::size_t end = first + count;
  const Packed plain(prepared, kernel.rows, kernel.columns);
  for (std::size_t row = first; row < end;) {
    const std::size_t slab = row / plain.height * plain.height;
    const std::size_t slab_end = std::min(end, slab + plain.height);
    for (std::size_t column = 0; column < kernel.columns; column += kTileColumns) {
      for (std::size_t i = row; i < slab_end; ++i) {
        pack_row(kernel.row(i) + column, std::min(kTileColumns, kernel.columns - column),
                 plain.panel(slab, column) + (i - slab) * kTileColumns, 0, nullptr);
      }
    }
    row = slab_end;
  }
  const Packed transposed(plain.end(), kernel.columns, kernel.rows);
  for (std::size_t row = first; row < end; row += kTileColumns) {
    const Matrix rows = kernel.row_range(row, std::min(kTileColumns, end - row));
    for (std::size_t slab = 0; slab < transposed.rows; slab += transposed.height) {
      transpose_into_panel(rows.column_range(slab, transposed.rows_of(slab)),
                           transposed.panel(slab, row));
    }
  }
}

/// Moves `tile` along a row of panels.
HWY_NOINLINE void sweep(const Tile& first, std::size_t panel_stride, std::size_t columns) {
  Tile tile = first;
  tile.b_step = kTileColumns;
  for (std::size_t column = 0; column < columns; column += kTileColumns) {
    multiply_tile(tile, columns - column);
    tile.b += panel_stride;
    tile.c += kTileColumns;
    if (tile.epilogue.bias != nullptr) tile.epilogue.bias += kTileColumns;
    if (tile.epilogue.gate != nullptr) tile.epilogue.gate += kTileColumns;
  }
}

void multiply_packed(const Matrix& a, const Packed<const float>& b, const Matrix& c,
                     const Epilogue& epilogue) {
  for (std::size_t slab = 0; slab < b.rows; slab += b.height) {
    const std::size_t terms = b.rows_of(slab);
    Epilogue whole = slab + terms == b.rows ? epilogue : Epilogue{};
    whole.accumulate = epilogue.accumulate || slab > 0;
    for (std::size_t column = 0; column < c.columns; column += kBlockColumns) {
      for (std::size_t row = 0; row < c.rows; row += kTileRows) {
        Tile tile{.a = a.row(row) + slab,
                  .a_stride = a.stride,
                  .a_step = 1,
                  .b = b.panel(slab, column),
                  .c = c.row(row) + column,
                  .c_stride = c.stride,
                  .rows = std::min(kTileRows, c.rows - row),
                  .terms = terms,
                  .epilogue = whole};
        if (whole.bias != nullptr) tile.epilogue.bias += column;
        if (whole.gate != nullptr) tile.epilogue.gate += row * c.stride + column;
        sweep(tile, terms * kTileColumns, std::min(kBlockColumns, c.columns - column));
      }
    }
  }
}

void multiply_forward(const Matrix& x, const float* prepared, const Matrix& y,
                      const Epilogue& epilogue) {
  multiply_packed(x, Packed(prepared, x.columns, y.columns), y, epilogue);
}

void multiply_backward(const Matrix& dy, const float* prepared, const Matrix& dx,
                       const Epilogue& epilogue) {
  const float* transposed = Packed(prepared, dx.columns, dy.columns).end();
  multiply_packed(dy, Packed(transposed, dy.columns, dx.columns), dx, epilogue);
}

// The extra line keeps the panels, which are filled side by side, in different sets of the cache.
constexpr std::size_t kLeftPanel = kGradientSlabRows * kTileRows + kPadding;
constexpr std::size_t kRightPanel = kGradientSlabRows * kTileColumns + kPadding;
constexpr std::size_t kLeftFloats = divide_up(kMaxGradientRows, kTileRows) * kLeftPanel;
constexpr std::size_t kRightFloats = kBlockColumns / kTileColumns * kRightPanel;
constexpr std::size_t kRowsAhead = 8;

/// Into the second-level cache, which has room for more requests than the first.
HWY_INLINE void prefetch(const float* line) { __builtin_prefetch(line, 0, 2); }

/// Takes several rows at a time, so that each panel gets whole cache lines.
void pack_left(const Matrix& x, float* panels) {
  // One vector moves a panel's row, and two floats more that the next row then overwrites.
  constexpr std::size_t kMoved = 8;
  const std::size_t whole = x.columns < kMoved ? 0 : (x.columns - kMoved) / kTileRows + 1;
  const std::size_t grouped = x.rows / kRowsAhead * kRowsAhead;
  for (std::size_t first = 0; first < grouped; first += kRowsAhead) {
    const std::size_t ahead = first + kRowsAhead < grouped ? kRowsAhead * x.stride : 0;
    for (std::size_t panel = 0; panel < whole; ++panel) {
      const float* from = x.row(first) + panel * kTileRows;
      float* to = panels + panel * kLeftPanel + first * kTileRows;
      for (std::size_t row = 0; row < kRowsAhead; ++row, from += x.stride, to += kTileRows) {
        if (panel % 2 == 0) prefetch(from + ahead);
        std::memcpy(to, from, kMoved * sizeof(float));
      }
    }
  }
  for (std::size_t row = 0; row < x.rows; ++row) {
    for (std::size_t column = row < grouped ? whole * kTileRows : 0; column < x.columns; ++column) {
      panels[column / kTileRows * kLeftPanel + row * kTileRows + column % kTileRows] =
          x.row(row)[column];
    }
  }
}

void multiply_gradient(const Matrix& x, const Matrix& dy, const Matrix& dk, float* db,
                       bool accumulate, Buffer& scratch) {
  float* left = scratch.reserve(kLeftFloats + kRightFloats);
  float* right = left + kLeftFloats;
  if (db != nullptr && !accumulate) std::fill_n(db, dk.columns, 0.0f);
  const std::size_t height = slab_height(x.rows, kGradientSlabRows);
  for (std::size_t slab = 0; slab < x.rows; slab += height) {
    const std::size_t terms = std::min(height, x.rows - slab);
    pack_left(x.row_range(slab, terms), left);
    for (std::size_t column = 0; column < dk.columns; column += kBlockColumns) {
      const Matrix block = dy.row_range(slab, terms)
                               .column_range(column, std::min(kBlockColumns, dk.columns - column));
      for (std::size_t row = 0; row < terms; ++row) {
        const float* later = block.row(std::min(row + kRowsAhead, terms - 1));
        for (std::size_t i = 0; i < block.columns; i += kPadding) prefetch(later + i);
        pack_row(block.row(row), block.columns, right + row * kTileColumns, kRightPanel,
                 db == nullptr ? nullptr : db + column);
      }
      for (std::size_t row = 0; row < dk.rows; row += kTileRows) {
        sweep({.a = left + row / kTileRows * kLeftPanel,
               .a_stride = 1,
               .a_step = kTileRows,
               .b = right,
               .c = dk.row(row) + column,
               .c_stride = dk.stride,
               .rows = std::min(kTileRows, dk.rows - row),
               .terms = terms,
               .epilogue = {.accumulate = accumulate || slab > 0}},
              kRightPanel, block.columns);
      }
    }
  }
}

}  // namespace
}  // namespace roundel::recommender::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace roundel::recommender {
namespace {

HWY_EXPORT(pack_kernel);
HWY_EXPORT(multiply_forward);
HWY_EXPORT(multiply_backward);
HWY_EXPORT(multiply_gradient);

class Float32Multiplier final : public Multiplier {
 public:
  void prepare(const Matrix& kernel, std::size_t first_row, std::size_t rows,
               float* prepared) override {
    HWY_DYNAMIC_DISPATCH(pack_kernel)(kernel, first_row, rows, prepared);
  }
  void forward(const Matrix& x, const float* prepared, const Matrix& y,
               const Epilogue& epilogue) override {
    HWY_DYNAMIC_DISPATCH(multiply_forward)(x, prepared, y, epilogue);
  }
  void backward(const Matrix& dy, const float* prepared, const Matrix& dx,
                const Epilogue& epilogue) override {
    HWY_DYNAMIC_DISPATCH(multiply_backward)(dy, prepared, dx, epilogue);
  }
  void weight_gradient(const Matrix& x, const Matrix& dy, const Matrix& dk, float* db,
                       bool accumulate) override {
    HWY_DYNAMIC_DISPATCH(multiply_gradient)(x, dy, dk, db, accumulate, scratch_);
  }

 private:
  Buffer scratch_;
};

}  // namespace

std::unique_ptr<Multiplier> make_float32_multiplier() {
  return std::make_unique<Float32Multiplier>();
}

}  // namespace roundel::recommender
#endif
