#include "amx_model.hpp"

#include <array>
#include <optional>
#include <stdexcept>

#include "cpu/simd/amx_patch.hpp"
#include "cpu/simd/blocked.hpp"
#include "cpu/targets.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::avx2 {
namespace {

/// It has the members of TileUnit. Where the processor would fault for want of a configuration, it throws.
class ModelUnit {
 public:
  ModelUnit() { tiles_.emplace(); }
  ~ModelUnit() { tiles_.reset(); }

  template <int Tile>
  static void zero() {
    tile(Tile) = {};
  }

  template <int Tile>
  static void load(const float* from, int64_t pitch) {
    for (int row = 0; row < kAmxSide; ++row) std::memcpy(&tile(Tile)[row], from + (row * pitch), sizeof(Row));
  }

  template <int Tile>
  static void stream(const float* from, int64_t pitch) {
    load<Tile>(from, pitch);
  }

  template <int Tile>
  static void store(float* to, int64_t pitch) {
    for (int row = 0; row < kAmxSide; ++row) std::memcpy(to + (row * pitch), &tile(Tile)[row], sizeof(Row));
  }

  template <int Sums, int A, int B>
  static void accumulate_bf16() {
    accumulate(add_bf16, tile(Sums), tile(A), tile(B));
  }

  template <int Sums, int A, int B>
  static void accumulate_int8() {
    accumulate(add_int8, tile(Sums), tile(A), tile(B));
  }

 private:
  using Row = std::array<uint32_t, kAmxSide>;
  using Register = std::array<Row, kAmxSide>;
  using Columns = Words[kAmxSide];

  static Register& tile(int number) {
    if (!tiles_) throw std::logic_error("the tiles are not configured");
    return tiles_->at(number);
  }

  static Floats flushed(Floats values) { return absolute(values) < 0x1p-126F ? splat(0.0F) : values; }

  /// The even and the odd elements are summed apart, and then join the sum.
  static Words add_bf16(Words sums, const Row& a, const Columns& b) {
    Floats even{};
    Floats odd{};
    for (int l = 0; l < kAmxSide; ++l) {
      const Words pair = Words{} + a[l];
      even = flushed(mul_add(flushed(from_bits(pair << 16U)), flushed(from_bits(b[l] << 16U)), even));
      odd = flushed(mul_add(flushed(from_bits(pair & 0xFFFF0000U)), flushed(from_bits(b[l] & 0xFFFF0000U)), odd));
    }
    return bits_of(flushed(flushed(from_bits(sums)) + flushed(even + odd)));
  }

  static Words add_int8(Words sums, const Row& a, const Columns& b) {
    for (int l = 0; l < kAmxSide; ++l) {
      for (unsigned shift = 0; shift < 32; shift += 8) {
        const Words extended = (((b[l] >> shift) & 0xFFU) ^ 0x80U) - 0x80U;
        sums += extended * static_cast<uint32_t>(static_cast<int8_t>(a[l] >> shift));
      }
    }
    return sums;
  }

  static TW_NOINLINE void accumulate(decltype(add_int8)* add, Register& sums, const Register& a, const Register& b) {
    for (int col = 0; col < kAmxSide; col += kLanes) {
      Columns columns;
      for (int l = 0; l < kAmxSide; ++l) columns[l] = avx2::load<Words>(&b[l][col]);
      for (int row = 0; row < kAmxSide; ++row) {
        avx2::store(add(avx2::load<Words>(&sums[row][col]), a[row], columns), &sums[row][col]);
      }
    }
  }

  static inline thread_local std::optional<std::array<Register, 8>> tiles_;
};

}  // namespace
}  // namespace tilewright::cpu::avx2
TW_END_TARGET;

namespace tilewright::cpu {

void offer_amx_model() {
  using namespace avx2;
  const Kernels& kernels = instruction_set.kernels;
  using Bf16Op = AmxOp<ModelUnit, DType::bf16>;
  add_target(amx_target("model_amx_bf16", kernels, DType::bf16, blocked_with<Bf16Op>, amx_patch<Bf16Op>));
  add_target(amx_target("model_amx_int8", kernels, DType::i8, blocked_with<AmxOp<ModelUnit, DType::i8>>));
}

}  // namespace tilewright::cpu
