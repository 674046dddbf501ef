// Matrices, and the matrix product that all the kernels use.

// A view of rows of floats. It does not own their memory.
struct Rows {
  float* data;
  Index stride;

  float* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row, Index column) const { return {data + row * stride + column, stride}; }
};

// Returns the stride for rows of `columns` floats, so that a whole vector can be loaded or stored at any column.
inline Index stride_for(Index columns) {
  const Index stride = round_up(columns + kLanes - 1, kLanes);
  return stride % 64 ? stride : stride + kWidest;  // rows a power of two apart would map to the same cache sets
}

// A matrix that owns its memory and starts as zeros. Each row is padded, so a vector may extend past its last column.
class Matrix : public Rows {
 public:
  Matrix(Index rows, Index columns) : Rows{nullptr, stride_for(columns)}, memory_(rows * stride + kWidest) {
    data = memory_.data() + -reinterpret_cast<std::uintptr_t>(memory_.data()) / sizeof(float) % kWidest;  // aligned
  }
  Matrix(Matrix&&) = default;

 private:
  std::vector<float> memory_;
};

// The left matrix of a product. It is read one number at a time, so transposing it only swaps its strides.
struct Factor {
  const float* data;
  Index row_stride, column_stride;
};

inline Factor plain(Rows rows) { return {rows.data, rows.stride, 1}; }
inline Factor transposed(Rows rows) { return {rows.data, 1, rows.stride}; }

enum class Result { kReplaces, kIsAdded };

// A tile is the block of the result that is accumulated in vector registers. AVX-512 has 32 registers, and the other
// instruction sets have at least 16.
constexpr int kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2;

template <int kRows, int kVectors>
inline void multiply_tile(Factor a, Rows b, Rows c, Index depth, Result result) {
  Vector sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int at = 0; at < kRows * kVectors; ++at) {
    const int row = at / kVectors, part = at % kVectors;
    sums[row][part] = result == Result::kIsAdded ? load(c[row] + part * kLanes) : Vector{};
  }
  for (Index k = 0; k < depth; ++k) {
#pragma GCC unroll 24
    for (int at = 0; at < kRows * kVectors; ++at) {
      const int row = at / kVectors, part = at % kVectors;
      sums[row][part] += a.data[row * a.row_stride + k * a.column_stride] * load(b[k] + part * kLanes);
    }
  }
#pragma GCC unroll 24
  for (int at = 0; at < kRows * kVectors; ++at) {
    const int row = at / kVectors, part = at % kVectors;
    store(c[row] + part * kLanes, sums[row][part]);
  }
}

// Computes a strip of the result, which is `kVectors` vectors wide, from top to bottom in the tallest tiles that fit.
template <int kRows, int kVectors>
inline void multiply_strip(Factor a, Rows b, Rows c, Index rows, Index depth, Result result) {
  for (; rows >= kRows; rows -= kRows) {
    multiply_tile<kRows, kVectors>(a, b, c, depth, result);
    a.data += kRows * a.row_stride;
    c.data += kRows * c.stride;
  }
  if constexpr (kRows > 1) {
    if (rows) multiply_strip<kRows - 1, kVectors>(a, b, c, rows, depth, result);
  }
}

// Computes the result from left to right, in the widest strips that fit.
template <int kVectors>
inline void multiply_strips(Factor a, Rows b, Rows c, Index rows, Index depth, Index vectors, Result result) {
  for (; vectors >= kVectors; vectors -= kVectors) {
    multiply_strip<kTileRows, kVectors>(a, b, c, rows, depth, result);
    b.data += kVectors * kLanes;
    c.data += kVectors * kLanes;
  }
  if constexpr (kVectors > 1) {
    if (vectors) multiply_strips<kVectors - 1>(a, b, c, rows, depth, vectors, result);
  }
}

// Computes c (rows, columns) from a (rows, depth) times b (depth, columns). It rounds `columns` up to whole vectors.
inline void multiply(Factor a, Rows b, Rows c, Index rows, Index depth, Index columns, Result result) {
  constexpr Index kMostDepth = 96;  // a strip of b then stays in the L1 cache for all the tiles of a strip
  const Index parts = (depth + kMostDepth - 1) / kMostDepth, vectors = (columns + kLanes - 1) / kLanes;
  const Index part = parts > 1 ? (depth + parts - 1) / parts : depth;
  for (Index k = 0; k < depth; k += part) {
    const Factor a_part = {a.data + k * a.column_stride, a.row_stride, a.column_stride};
    multiply_strips<kTileVectors>(a_part, b.from(k, 0), c, rows, std::min(part, depth - k), vectors, result);
    result = Result::kIsAdded;
  }
}

// Returns the transpose of an array (rows, columns).
inline Matrix transpose(const float* array, Index rows, Index columns) {
  Matrix result(columns, rows);
  for (Index first = 0; first < rows; first += kWidest) {
    for (Index column = 0; column < columns; ++column) {
      for (Index row = first; row < std::min(rows, first + kWidest); ++row) {
        result[column][row] = array[row * columns + column];
      }
    }
  }
  return result;
}

// Writes the sum of one row of each group's matrix, taken in the order of the groups.
inline void sum_row(const std::vector<Rows>& groups, Index row, Index columns, float* to) {
  copy(groups[0][row], columns, to);
  for (std::size_t group = 1; group < groups.size(); ++group) add(groups[group][row], columns, to);
}
