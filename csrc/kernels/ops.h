// The ops that a forward pass is recorded from. braid/ops.py says what each one computes.
//
// Each function checks its shapes once and returns the op to replay. Outputs are never inputs of the same op.
#pragma once

#include "kernels/matrix.h"
#include "runtime/step.h"

namespace braid {

// rows.cpp
Op embed(MatrixPtr table, float scale, TensorPtr out);
Op take_logit_rows(TensorPtr x, TensorPtr out);
Op add(TensorPtr x, TensorPtr y, float scale, TensorPtr out);
Op norm(TensorPtr x, std::vector<float> weight, float eps, TensorPtr out);
Op rope_angles(std::vector<float> frequencies, float amplitude, TensorPtr out);  // rows of [cosines | sines]
Op rope(TensorPtr x, TensorPtr angles, int head_width, TensorPtr out);

// linear.cpp
struct Linear {
  MatrixPtr matrix;
  std::vector<float> bias;  // empty, or padded to whole strips
  float scale;

  Linear(MatrixPtr matrix, std::vector<float> bias, float scale);
  void multiply(int strip, const Tokens& tokens, float* out, size_t stride) const;
};

Op linear(TensorPtr x, std::vector<Linear> layers, std::vector<TensorPtr> outs);

// experts.cpp. A routing row is [k expert numbers | k weights].
struct Mlp {
  Linear gate, up, down;
};

Op gated_mlp(TensorPtr x, Mlp mlp, TensorPtr out);
Op experts(TensorPtr x, TensorPtr routing, std::vector<Mlp> experts, TensorPtr out);

// route.cpp
Op route(TensorPtr logits, bool renormalize, TensorPtr routing);

// attention.cpp
class KVLayer;
Op attention(TensorPtr q, TensorPtr k, TensorPtr v, std::shared_ptr<KVLayer> cache, float scale, TensorPtr out);

}  // namespace braid
