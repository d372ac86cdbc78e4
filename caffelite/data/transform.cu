#include "../devices/common.cuh"

// Crop, mirror, subtract the mean and scale. A warp makes one row of the output, so `count` is 32 for each row.
// `windows` has each image's top, left and mirror flag. The mean's steps are 0 along the axes that it lacks.
template <class From, class To>
__global__ void transform_images(Index count, const From* images, const int* windows, const To* mean, To* out,
                                 Index channels, Index height, Index width, Index image_step, Index channel_step,
                                 Index row_step, Index column_step, Index mean_channel_step, Index mean_row_step,
                                 Index mean_column_step, double scale) {
  constexpr int AT_ONCE = 4;  // loads, before any store
  FOR_EACH(i, count) {
    const Index row = i / 32, plane = quotient(row, height), image = quotient(plane, channels);
    const int* window = windows + 3 * image;
    const Index channel = plane - image * channels, y = row - plane * height + window[0], left = window[1];
    const bool mirror = window[2];
    const From* pixels = images + image * image_step + channel * channel_step + y * row_step;
    const To* means = mean + channel * mean_channel_step + y * mean_row_step;
    for (Index first = i % 32; first < width; first += 32 * AT_ONCE) {
      To values[AT_ONCE];
      UNROLL for (int at = 0; at < AT_ONCE; ++at) {
        const Index x = min(first + 32 * at, width - 1), column = left + (mirror ? width - 1 - x : x);
        values[at] = (To(pixels[column * column_step]) - means[column * mean_column_step]) * To(scale);
      }
      UNROLL for (int at = 0; at < AT_ONCE; ++at) {
        if (first + 32 * at < width) out[row * width + first + 32 * at] = values[at];
      }
    }
  }
}
