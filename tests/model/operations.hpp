// Seeded calls of the public API, checked element by element against loops in double.
// Each runs every `algo` that can take the call and starts with `prefix`, and returns how many those were.
#pragma once

#include <functional>
#include <string>

#include <tilewright/tilewright.hpp>

#include "model/tensor.hpp"

namespace tilewright::model {

struct Subject {
  Device device;
  std::string prefix;
  int64_t most_rows = 140, most_depth = 300;  ///< of the products with ragged extents
  /// If it is not 0, K is a multiple of this, a weight is packed as gated only for a gated activation, and only every
  /// fifth algo runs. That suits a route which needs those two, and has many variants.
  int64_t depth_unit = 0;
  bool aligns_inputs = false;  ///< The route needs aligned rows, and is reached by a way that makes no copies.

  [[nodiscard]] Layout input_layout(Random& random) const { return aligns_inputs ? Layout::pitched : random.layout(); }
};

struct Extents {
  int64_t m, n, k;
};

/// Runs a call with a workspace that ends at an unmapped page.
void execute(const Call& call);

struct Result {
  DType dtype;
  Shape shape;
  Layout layout;
  std::vector<double> expected;
  double tolerance = 0;
};

/// Gives `plan` a fresh output for each algo, and expects the result there.
int check(const Subject& subject, const Result& result,
          const std::function<Call(const TensorView&, const Options&)>& plan);

/// With aligned rows and no epilogue, and summed exactly. 8-bit types go through scaled_linear.
int check_plain_product(const Subject& subject, DType input, Extents extents, Precision precision = Precision::full);

/// With aligned rows, a bias, scales for 8-bit types, and an aligned 16-bit output.
int check_biased_product(const Subject& subject, DType input, DType output, Extents size);

/// The seed picks ragged extents, layouts and an epilogue.
int check_linear(const Subject& subject, DType input, unsigned seed);
int check_block_scaled(const Subject& subject, unsigned seed);
int check_batched_matmul(const Subject& subject, DType input, unsigned seed);
int check_packed(const Subject& subject, DType input, WeightFormat format, unsigned seed);
int check_conv1d(const Subject& subject, unsigned seed);
int check_quantize_rows(const Subject& subject, unsigned seed);
int check_quantize_groups(const Subject& subject, unsigned seed);

/// Dense rows or groups of any length, type and pitch, to either code. Some hold only zeros, and some a NaN or an
/// infinity.
int check_quantize_spans(const Subject& subject, unsigned seed);

/// Multiplies all 256 E4M3 codes by one, on either side.
int check_every_fp8_code(const Subject& subject);

/// Runs the checks with the waves in either order, and keeps their failures from the running test.
int count_failures(const std::function<void()>& checks);

/// `rounds` of each kind of product above with each input type, each of which some algo must take.
void check_every_product(const Subject& subject, unsigned rounds, bool with_fp32);

}  // namespace tilewright::model
