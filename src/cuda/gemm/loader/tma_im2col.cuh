// The loader of a convolution's activations. TMA's im2col mode gathers a run of output pixels' inputs for one filter
// tap, wraps across rows, frames and images, and fills the padding with zeros. Nothing outside this file and its map
// knows how many axes the image has.
#pragma once

#include "cuda/gemm/loader/tma.cuh"

namespace tilewright::cuda {

template <MmaOperand Operand, int Axes = 2>
class TmaIm2colLoader : public TmaLoaderBase<Operand> {
  using Base = TmaLoaderBase<Operand>;
  using Base::box_, Base::im2col_, Base::map_;

 public:
  template <class Params>
  static TW_DEVICE bool applies(const Params& params) {
    return params.loaders.im2col.axes == Axes;
  }

  /// The table's y counts output pixels, which become the map's (x, y, image) or (x, y, z, image).
  template <class Params>
  TW_DEVICE TmaIm2colLoader(const Params& params, ClusterCoord coord, const WorkTile& work)
      : Base(params.loaders, params.cluster, coord, work) {
    box_.w = box_.y;
    box_.y = (im2col_.out_width.divmod(box_.w) * im2col_.stride_w) - im2col_.pad_left;
    box_.z = (im2col_.out_height.divmod(box_.w) * im2col_.stride_h) - im2col_.pad_top;
    int tap = Base::seek(work);
    right_ = im2col_.filter_width.divmod(tap) * im2col_.dilation_w;
    if constexpr (Axes == 2) {
      down_ = tap * im2col_.dilation_h;
    } else {
      image_ = box_.w;
      box_.w = (im2col_.out_depth.divmod(image_) * im2col_.stride_d) - im2col_.pad_front;
      down_ = im2col_.filter_height.divmod(tap) * im2col_.dilation_h;
      back_ = tap * im2col_.dilation_d;
    }
  }

  /// Only the tiled mode's boxes are prefetched.
  TW_DEVICE void prefetch(const WorkTile& /*work*/) const {}

  TW_DEVICE void issue(Stage stage) {
    if constexpr (Axes == 2) {
      ptx::tma_load_im2col(map_, box_, right_, down_, Base::arrive(stage));
    } else {
      ptx::tma_load_im2col(map_, box_, image_, right_, down_, back_, Base::arrive(stage));
    }
    if (!Base::advance()) return;
    right_ += im2col_.dilation_w;
    if (right_ != static_cast<int>(im2col_.filter_width.value) * im2col_.dilation_w) return;
    right_ = 0;
    down_ += im2col_.dilation_h;
    if (Axes == 2 || down_ != static_cast<int>(im2col_.filter_height.value) * im2col_.dilation_h) return;
    down_ = 0;
    back_ += im2col_.dilation_d;
  }

 private:
  int right_, down_, back_ = 0;  ///< The filter tap lies this many pixels from the first.
  int image_ = 0;                ///< With two axes, the box has room for this.
};

}  // namespace tilewright::cuda
