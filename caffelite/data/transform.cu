#include "../devices/common.cuh"

// Crop, mirror, subtract the mean and scale. A warp makes one row of the output, so `count` is 32 for each row.
// `windows` has each image's top, left and mirror flag. The mean's steps are 0 along the axes that it lacks.
template <class From, class To>
__global__ void transform_images(Index count, const From* images, const int* windows, const To* mean, To* out,
                                 Index channels, Index height, Index width, Index image_step, Index channel_step,
                                 Index row_step, Index column_step, Index mean_channel_step, Index mean_row_step,
                                 Index mean_column_step, double scale) {
  FOR_EACH(i, count) {
    const Index row = i / 32, plane = quotient(row, height), image = quotient(plane, channels);
    const int* window = windows + 3 * image;
    const Index channel = plane - image * channels, y = row - plane * height + window[0], left = window[1];
    const bool mirror = window[2];
    const From* pixels = images + image * image_step + channel * channel_step + y * row_step;
    const To* means = mean + channel * mean_channel_step + y * mean_row_step;
    for (Index x = i % 32; x < width; x += 32) {
      const Index column = left + (mirror ? width - 1 - x : x);
      out[row * width + x] = (To(pixels[column * column_step]) - means[column * mean_column_step]) * To(scale);
    }
  }
}
