// The tiles of a convolution whose channels come first, for a kernel whose vectors hold neighbouring pixels.
//
// A tile's inputs are first widened and padded into a patch, which has a plane for each channel and frame. With a
// stride of 2 the even and the odd rows, or columns, have planes of their own. Every tap is then one offset into the
// patch. Outputs take the planes' pitch too, so a vector runs on across rows, and the few lanes between two rows are
// dropped.
#pragma once

#include <string_view>
#include <vector>

#include "core/convolution.hpp"

namespace tilewright::cpu {

inline constexpr int kLongestChain = 4;

/// How many of `taps` neighbouring taps the next chain takes, so that the chains come out even.
constexpr int chain_length(int taps, int longest = kLongestChain) { return ceil_div(taps, ceil_div(taps, longest)); }

struct PlanarConv {
  /// The kernel reads and writes this many floats past the end of a patch or of a filter's sums.
  static constexpr int kOverrun = 256;
  static constexpr int kMostPixels = 4096;  ///< The sums of one filter take at most this many floats.
  static constexpr int kMostTaps = 2048;

  struct Axis {
    int64_t extent, outputs;  ///< These are the image's and the output's.
    int stride, before;
    int phases;    ///< It is 2 if the taps meet both even and odd positions of a stride of 2, and otherwise 1.
    int halo;      ///< A plane has this many more positions than its tile.
    int tile = 1;  ///< A tile has this many outputs.

    [[nodiscard]] int64_t tiles() const { return ceil_div(outputs, tile); }
  };

  /// Taps that lie one below another in a plane, so that the outputs of a column share their inputs.
  struct Chain {
    int offset, tap, length;  ///< The offset and the tap are the first one's.
  };

  /// It is empty if the kernel can run the convolution.
  static std::string_view why_unsupported(const Convolution& conv);

  /// An odd number of cache lines keeps the planes in different sets.
  static int plane_words(const Axis& y, const Axis& x) {
    constexpr int kLineWords = 16;
    return (ceil_div((y.tile + y.halo) * (x.tile + x.halo), kLineWords) | 1) * kLineWords;
  }

  explicit PlanarConv(const Convolution& convolution);

  [[nodiscard]] int pitch() const { return x.tile + x.halo; }
  [[nodiscard]] int plane() const { return plane_words(y, x); }

  /// They are numbered across a plane, then down it, and then by frame, group and image.
  [[nodiscard]] int64_t tiles() const;

  const Convolution& conv;
  Axis y, x;
  std::vector<int> offsets;   ///< There is one for each of a filter's weights, in PyTorch's order.
  std::vector<Chain> chains;  ///< They hold every tap once. There are none if no two taps would share an input.
  int chain_step = 0;         ///< The taps of a chain are this many weights apart.

 private:
  void link_chains();
};

}  // namespace tilewright::cpu
