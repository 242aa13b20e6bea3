#include "model/convolutions.hpp"

namespace tilewright::model {
namespace {

/// x is (B, D, H, W, C), the filter (F, T, R, S, C / groups), and the result (B, O, P, Q, F). Each pixel of x counts
/// `repeats` times along H and W.
std::vector<double> convolve(const Tensor& x, const Tensor& filter, const Conv3dGeometry& geometry, int64_t repeats,
                             const Shape& out) {
  const auto& image = x.view().shape;
  const auto& taps = filter.view().shape;
  const int64_t tap_count = taps[1] * taps[2] * taps[3];
  std::vector<double> sums(out[0] * out[1] * out[2] * out[3] * out[4]);
  for (int64_t i = 0; i < std::ssize(sums); ++i) {
    const int64_t f = i % out[4];
    const int64_t pixel = i / out[4];
    const std::array at{pixel / out[3] / out[2] % out[1], pixel / out[3] % out[2], pixel % out[3]};
    for (int64_t tap = 0; tap < tap_count; ++tap) {
      const std::array within{tap / taps[3] / taps[2], tap / taps[3] % taps[2], tap % taps[3]};
      int64_t source = pixel / out[3] / out[2] / out[1];
      bool is_inside = true;
      for (size_t axis = 0; axis < at.size(); ++axis) {
        const int64_t copies = axis > 0 ? repeats : 1;
        const int64_t place =
            (at[axis] * geometry.stride[axis]) - geometry.padding[2 * axis] + (within[axis] * geometry.dilation[axis]);
        is_inside = is_inside && place >= 0 && place < image[axis + 1] * copies;
        source = (source * image[axis + 1]) + (place / copies);
      }
      const int64_t first = (source * image[4]) + (f / (out[4] / geometry.groups) * taps[4]);
      for (int64_t c = 0; is_inside && c < taps[4]; ++c) {
        sums[i] += x[first + c] * filter[(((f * tap_count) + tap) * taps[4]) + c];
      }
    }
  }
  return sums;
}

}  // namespace

int check_convolution(const Subject& subject, Convolution kind, DType input, unsigned seed) {
  Random random(seed);
  const int64_t repeats = kind == Convolution::upsampled ? 2 : 1;
  Conv3dGeometry geometry{.groups = seed % 4 == 0 ? 2 : 1};
  const int64_t channels = seed % 2 == 0 ? 8 * random.between(1, 5) : random.between(1, 20);
  Shape taps{geometry.groups * random.between(1, 70), 1, 1, 1, channels};
  Shape image{random.between(1, 2), 1, 1, 1, geometry.groups * channels};
  Result result{random.float_type(), {image[0], 1, 1, 1, taps[0]}, random.layout()};
  for (size_t axis = kind == Convolution::volume ? 0 : 1; axis < 3; ++axis) {
    geometry.stride[axis] = random.between(1, 2);
    geometry.dilation[axis] = random.between(1, 2);
    taps[axis + 1] = random.between(1, 3);
    image[axis + 1] = random.between(5, kind == Convolution::flat ? 12 : 5);
    int64_t padded = image[axis + 1] * repeats;
    for (const size_t side : {2 * axis, (2 * axis) + 1}) padded += geometry.padding[side] = random.between(0, 2);
    result.shape[axis + 1] =
        ((padded - ((taps[axis + 1] - 1) * geometry.dilation[axis]) - 1) / geometry.stride[axis]) + 1;
  }
  const Tensor x = Tensor(subject.device, input, image, random.layout()).fill(random, 3);
  const Tensor filter = Tensor(subject.device, input, taps, random.layout()).fill(random, 3);
  const Tensor bias = Tensor(subject.device, random.float_type(), {taps[0]}).fill(random, 4);
  result.expected = convolve(x, filter, geometry, repeats, result.shape);
  for (int64_t i = 0; i < std::ssize(result.expected); ++i) result.expected[i] += bias[i % taps[0]];
  return check(subject, result, [&](const TensorView& out, const Options& options) {
    const Epilogue epilogue{.bias = bias.view()};
    if (kind == Convolution::volume) {
      const auto logical = [](const TensorView& view) { return view.permuted({0, 4, 1, 2, 3}); };
      return conv3d(logical(x.view()), logical(filter.view()), logical(out), geometry, epilogue, options);
    }
    const auto logical = [](const TensorView& view) { return view.permuted({0, 4, 2, 3}); };
    const auto& [stride, padding, dilation, groups] = geometry;
    const Conv2dGeometry flat{
        {stride[1], stride[2]}, {padding[2], padding[3], padding[4], padding[5]}, {dilation[1], dilation[2]}, groups};
    const auto operation = kind == Convolution::flat ? conv2d : upsampled_conv2d;
    return operation(logical(x.view()), logical(filter.view()), logical(out), flat, epilogue, options);
  });
}

}  // namespace tilewright::model
