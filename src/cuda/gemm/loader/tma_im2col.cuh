// The loader of a 2-D convolution's activations. TMA's im2col mode gathers a run of output pixels' inputs for one
// filter tap, wraps across rows and images, and fills the padding with zeros. Nothing outside this file and its map
// knows how many axes the image has.
#pragma once

#include "cuda/gemm/loader/tma.cuh"

namespace tilewright::cuda {

template <MmaOperand Operand>
class TmaIm2colLoader : public TmaLoaderBase<Operand> {
  using Base = TmaLoaderBase<Operand>;
  using Base::box_, Base::im2col_, Base::map_;

 public:
  template <class Params>
  static TW_DEVICE bool applies(const Params& params) {
    return params.loaders.im2col.enabled;
  }

  /// The table's y counts output pixels, which become the map's (x, y, image).
  template <class Params>
  TW_DEVICE TmaIm2colLoader(const Params& params, ClusterCoord coord, const WorkTile& work)
      : Base(params.loaders, params.cluster, coord, work) {
    box_.w = box_.y;
    box_.y = (im2col_.out_width.divmod(box_.w) * im2col_.stride_w) - im2col_.pad_left;
    box_.z = (im2col_.out_height.divmod(box_.w) * im2col_.stride_h) - im2col_.pad_top;
    int tap_row = Base::seek(work);
    right_ = im2col_.filter_width.divmod(tap_row) * im2col_.dilation_w;
    down_ = tap_row * im2col_.dilation_h;
  }

  /// Only the tiled mode's boxes are prefetched.
  TW_DEVICE void prefetch(const WorkTile& /*work*/) const {}

  TW_DEVICE void issue(Stage stage) {
    ptx::tma_load_im2col(map_, box_, right_, down_, Base::arrive(stage));
    if (!Base::advance()) return;
    right_ += im2col_.dilation_w;
    if (right_ != static_cast<int>(im2col_.filter_width.value) * im2col_.dilation_w) return;
    right_ = 0;
    down_ += im2col_.dilation_h;
  }

 private:
  int right_, down_;  ///< The filter tap lies this many pixels from the first.
};

}  // namespace tilewright::cuda
