// The public C++ interface, on the CPU. The Python tests cover the arithmetic in depth.
#include <gtest/gtest.h>

#include <memory_resource>

#include <tilewright/tilewright.hpp>

namespace tilewright {
namespace {

using Floats = std::vector<float>;

TensorView view(const Floats& values, std::initializer_list<int64_t> shape) {
  return TensorView::dense(values.data(), DType::f32, shape);
}

class Api : public testing::Test {
 protected:
  std::byte* allocate(size_t bytes) { return static_cast<std::byte*>(arena_.allocate(bytes, kWorkspaceAlignment)); }

  void run(const Call& call) { call.run(nullptr, {allocate(call.workspace_bytes()), call.workspace_bytes()}); }

  Allocator into(TensorView& result) {
    return [this, &result](const TensorView& layout) {
      result = layout;
      result.data = allocate(layout.elements() * sizeof(float));
      return result;
    };
  }

  static Floats values_of(const TensorView& dense) {
    const auto* first = static_cast<const float*>(dense.data);
    return {first, first + dense.elements()};
  }

 private:
  std::pmr::monotonic_buffer_resource arena_;
};

TEST_F(Api, ACallRunsAgainOnNewValues) {
  Floats a = {1, 2, 3, 4};
  const Floats y(4);
  const Call call = matmul(view(a, {2, 2}), view(a, {2, 2}).permuted({1, 0}), view(y, {2, 2}));
  run(call);
  EXPECT_EQ(y, (Floats{5, 11, 11, 25}));
  a[0] = 0;
  run(call);
  EXPECT_EQ(y, (Floats{4, 8, 8, 25}));
}

TEST_F(Api, NothingIsAllocatedForBadInput) {
  const Floats a(6);
  TensorView y;
  EXPECT_THROW(run(matmul(view(a, {2, 3}), view(a, {2, 3}), into(y))), std::invalid_argument);
  EXPECT_THROW(run(linear(view(a, {2, 3}), TensorView::dense(a.data(), DType::f16, {2, 3}), into(y))), TypeError);
  EXPECT_THROW(run(linear(view(a, {2, 3}), TensorView::dense(nullptr, DType::f32, {2, 3}), into(y))),
               std::invalid_argument);
  EXPECT_EQ(y.data, nullptr);
}

TEST_F(Api, AnAbsentDeviceIsAnError) {
  const Floats a(4);
  const Floats y(4);
  const Device absent{.kind = DeviceKind::cuda, .index = 99};
  const TensorView x = TensorView::dense(a.data(), DType::f32, {2, 2}, absent);
  EXPECT_THROW(run(matmul(x, x, TensorView::dense(y.data(), DType::f32, {2, 2}, absent))), std::invalid_argument);
}

TEST_F(Api, TheWorkspaceIsChecked) {
  const Floats x = {1, 2, 3, 4, 10, 20, 30, 40};  // channels first, so it is staged
  const Floats weight = {1, 1, 0, -1};
  const Floats y(2);
  const Call call = conv2d(view(x, {1, 2, 2, 2}), view(weight, {1, 2, 1, 2}), view(y, {1, 1, 2, 1}));
  const size_t bytes = call.workspace_bytes();
  ASSERT_GT(bytes, 0U);
  EXPECT_THROW(call.run(nullptr, {allocate(bytes), bytes - 1}), std::invalid_argument);
  EXPECT_THROW(call.run(nullptr, {allocate(bytes + 4) + 4, bytes}), std::invalid_argument);
  EXPECT_EQ(y, Floats(2));
  run(call);
  EXPECT_EQ(y, (Floats{-17, -33}));
}

TEST_F(Api, QuantisedRowsMultiply) {
  const Floats x = {127, -3, 254, 8};
  TensorView q;
  TensorView scale;
  TensorView y;
  run(quantize_rows(view(x, {2, 2}), DType::i8, into(q), into(scale)));
  EXPECT_EQ(values_of(scale), (Floats{1, 2}));
  run(scaled_linear(q, q, scale, scale, into(y), {}, {.out_dtype = DType::f32}));
  EXPECT_EQ(values_of(y), (Floats{16138, 32234, 32234, 64580}));
}

TEST_F(Api, Int4NeedsSomewhereToPutItsZeroPoints) {
  Floats dense(64);
  dense[0] = -1.5F;
  dense[33] = 6.0F;
  QuantizedWeight source{.format = WeightFormat::int4};
  TensorView zeros;
  TensorView unused;
  EXPECT_THROW(run(quantize_weight(view(dense, {1, 64}), source.format, into(unused), into(unused), into(unused))),
               std::invalid_argument);
  run(quantize_weight(view(dense, {1, 64}), source.format, into(source.data), into(source.scale), into(unused),
                      into(zeros)));
  EXPECT_EQ(*static_cast<const uint8_t*>(zeros.data), 3);
  source.zero_point = zeros;

  PackedWeight packed = PackedWeight::describe(source);
  packed.storage = allocate(packed.bytes());
  run(pack_weight(source, packed));
  TensorView y;
  run(dequantize(packed, DType::f32, into(y)));
  EXPECT_EQ(values_of(y), dense);
  EXPECT_THROW(run(unpack_weight(packed, into(unused), into(unused), into(unused))), std::invalid_argument);
  packed.groups = 3;
  EXPECT_THROW(run(dequantize(packed, DType::f32, into(y))), std::invalid_argument);
}

TEST_F(Api, AWeightIsQuantisedPackedAndUsed) {
  Floats dense(32);
  dense[0] = 0.5F;
  dense[1] = -6.0F;
  QuantizedWeight source{.format = WeightFormat::mxfp4};
  TensorView unused;
  run(quantize_weight(view(dense, {1, 32}), source.format, into(source.data), into(source.scale), into(unused)));
  EXPECT_EQ(*static_cast<const uint8_t*>(source.data.data), 0xF1);

  PackedWeight packed = PackedWeight::describe(source);
  packed.storage = allocate(packed.bytes());
  run(pack_weight(source, packed));
  TensorView y;
  run(dequantize(packed, DType::f32, into(y)));
  EXPECT_EQ(values_of(y), dense);

  const std::vector<uint16_t> ones(32, 0x3F80);
  run(linear(TensorView::dense(ones.data(), DType::bf16, {1, 32}), packed, into(y), {}, {.out_dtype = DType::f32}));
  EXPECT_EQ(values_of(y), Floats{-5.5F});
}

TEST_F(Api, DecodeContinuesPrefill) {
  const Floats x = {1, 2, 3};
  const Floats weight = {100, 10, 1};
  const Floats states(2);
  const std::array<int32_t, 2> offsets = {0, 3};
  const Conv1d conv{.weight = view(weight, {1, 3}), .states = view(states, {1, 1, 2})};
  TensorView y;
  run(causal_conv1d_varlen(view(x, {1, 3}), conv, {.offsets = TensorView::dense(offsets.data(), DType::i32, {2})},
                           into(y)));
  EXPECT_EQ(values_of(y), (Floats{1, 12, 123}));
  run(causal_conv1d_update(view(x, {1, 1}), conv, into(y)));
  EXPECT_EQ(values_of(y), Floats{231});
  EXPECT_EQ(states, (Floats{3, 1}));
}

}  // namespace
}  // namespace tilewright
