// A weight matrix in its stored format, interleaved into panels (see formats/block.h).
#pragma once

#include <span>
#include <string>

#include "kernels/activations.h"
#include "runtime/memory.h"

namespace braid {

inline constexpr int kStrip = 32;      // rows multiplied in one call: one InputGroup of the next product
inline constexpr int kMaxTokens = 64;  // tokens multiplied in one call

// The tokens of one call. A matrix reads the form that suits its format.
struct Tokens {
  int count;
  const float* const* floats;
  const InputGroup* const* groups;
};

struct FormatKernels;

class Matrix {
 public:
  Matrix(Arena& arena, const std::string& format, int rows, int columns);

  int rows() const { return rows_; }
  int columns() const { return columns_; }
  int num_strips() const { return ceil_div(rows_, kStrip); }
  bool is_quantized() const;

  // Takes whole rows in file order, from `first_row` on. Threads may fill different rows at once.
  void fill(int first_row, std::span<const uint8_t> stored);

  // out[token][0 .. kStrip) = the products of one strip's rows with each token. Past the last row it is undefined.
  void multiply(int strip, const Tokens& tokens, float* out, size_t stride) const;

  void decode_row(int row, float* out) const;

 private:
  const FormatKernels& format_;
  int rows_, columns_;
  size_t row_bytes_;
  Bytes panels_;
};

using MatrixPtr = std::shared_ptr<Matrix>;

}  // namespace braid
