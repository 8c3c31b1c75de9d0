// Conversions between Python's objects and the kernels' own: arrays, batches, draws and samples. All need the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "kernels/sample.h"
#include "kernels/stored.h"
#include "runtime/step.h"

namespace nb = nanobind;

namespace braid {

// A contiguous array. nanobind converts one that has another type or order.
template <class T, int kDimensions = 1>
using Array = nb::ndarray<const T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;

// A two-dimensional array of any type, with any strides.
using AnyArray = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;

// Constructs a Stored at `self`. It copies nothing, and keeps the arrays alive.
void make_stored(Stored* self, Packing packing, AnyArray blocks, std::optional<AnyArray> scales,
                 std::optional<AnyArray> zeros);

// Copies an array's rows into a tensor, which takes their number.
void write_tensor(Tensor& tensor, const Array<float, 2>& values);

// Returns a copy of a tensor as a NumPy array.
nb::object read_tensor(const Tensor& tensor);

// The arrays of a braid.core.batch.Batch, by the names of its fields. They stay alive as long as this does.
class BatchArrays {
 public:
  explicit BatchArrays(nb::handle fields);

  const Batch& batch() const { return batch_; }

 private:
  // Returns a view of the field with this name, and keeps its array.
  Batch::Ints ints(const char* name);

  Batch batch_;
  nb::handle fields_;
  std::vector<Array<int32_t>> ints_;
  std::vector<Array<float, 2>> floats_;
};

// Returns the draws in a list of braid.core.draw.Draw tuples, whose fields it reads by position.
std::vector<Draw> draws_from_python(const nb::list& tuples);

// Returns (token, logprob, rank, the top tokens as int32 bytes, their logprobs as float32 bytes) for each sample.
nb::list samples_to_python(const std::vector<Sample>& samples);

}  // namespace braid
