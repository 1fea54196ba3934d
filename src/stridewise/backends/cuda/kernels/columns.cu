// im2col and its adjoint.

// An array as (image, channel, flat tap, flat window), with strides in elements.
template <class Element>
struct Columns {
  Element* data;
  Index image_stride, channel_stride, tap_stride, window_stride;

  __device__ Element& operator()(const Problem& problem, Index image, Index channel, const Point& tap, const Point& window) const {
    return data[image * image_stride + channel * channel_stride + flatten<&Axis::kernel>(problem, tap) * tap_stride +
                flatten<&Axis::out>(problem, window) * window_stride];
  }
};

extern "C" __global__ void im2col(Problem problem, View<const T> x, Columns<T> columns, T fill) {
  for_own_tiles<&Axis::out>(problem, [&](Index image, Index channel, const Point& window) {
    Box<taps_of>(problem, window).for_each([&](const Point& cell, const Point& tap) {
      bool inside = true;
      EACH_AXIS(a) inside &= cell.at[a] >= 0 && cell.at[a] < problem.axes[a].size;
      columns(problem, image, channel, tap, window) = inside ? x(image, channel, cell) : fill;
    });
  });
}

extern "C" __global__ void col2im(Problem problem, Columns<const T> columns, View<T> x) {
  for_own_tiles<&Axis::size>(problem, [&](Index image, Index channel, const Point& cell) {
    Sum sum;
    Box<windows_of>(problem, cell).for_each([&](const Point& window, const Point& tap) { sum.add(columns(problem, image, channel, tap, window)); });
    x(image, channel, cell) = sum.value();
  });
}
