// A convolution as products. The inputs that one output pixel reads, its patch, make a row of the left factor. The
// patches are gathered for a few pixels at a time, so that they stay in the cache.

class Convolution {
 public:
  explicit Convolution(const ConvJob& job)
      : job_(job),
        outputs_(job.axes[0].output * job.axes[1].output * job.axes[2].output),
        image_(job.axes[0].input * job.axes[1].input * job.axes[2].input * job.in_features),
        patch_(job.axes[0].kernel * job.axes[1].kernel * job.axes[2].kernel * job.in_features),
        groups_(job.batch, (4 * kPixels + outputs_ - 1) / outputs_, patch_ * job.out_features) {}

  void forward(const ForEach& for_each) const {
    const Index width = job_.out_features;
    const Matrix weight(patch_, width);
    for (Index row = 0; row < patch_; ++row) copy(job_.values.weight + row * width, width, weight[row]);
    for_each(groups_.count, work(), [&](Index group) {
      const Matrix patches(kPixels, patch_), y(kPixels, width);
      for (Index first = first_pixel(group); first < first_pixel(group + 1); first += kPixels) {
        const Index count = std::min(kPixels, first_pixel(group + 1) - first);
        gather(first, count, patches);
        multiply(plain(patches), weight, y, count, patch_, width, Result::kReplaces);
        for (Index row = 0; row < count; ++row) copy(y[row], width, job_.values.y + (first + row) * width);
      }
    });
  }

  void backward(const ForEach& for_each) const {
    const Index width = job_.out_features;
    const Matrix back = transpose(job_.values.weight, job_.gradients.x ? patch_ : 0, width);
    std::vector<std::unique_ptr<Matrix>> sums(groups_.count);
    for_each(groups_.count, 2 * work(), [&](Index group) {
      sums[group] = std::make_unique<Matrix>(job_.gradients.weight ? patch_ : 0, width);
      backward_group(group, back, *sums[group]);
    });
    if (!job_.gradients.weight) return;
    std::vector<Rows> of_groups;
    for (const std::unique_ptr<Matrix>& sum : sums) of_groups.push_back(*sum);
    for (Index row = 0; row < patch_; ++row) sum_row(of_groups, row, width, job_.gradients.weight + row * width);
  }

 private:
  static constexpr Index kPixels = 96, kPadding = -1;

  const ConvJob& job_;
  const Index outputs_, image_, patch_;  // the pixels of an output image, and the floats of an input image and a patch
  const Groups groups_;

  double work() const { return double(job_.batch) * outputs_ * patch_ * round_up(job_.out_features, 2 * kLanes); }
  Index first_pixel(Index group) const { return groups_.first(group) * outputs_; }

  // Calls visit(pixel, place in its patch, place in x or kPadding, length) for each piece of `count` pixels' patches.
  template <class Visit>
  void for_each_piece(Index first, Index count, Visit visit) const {
    const ConvAxis deep = job_.axes[0], down = job_.axes[1], across = job_.axes[2];
    const Index features = job_.in_features;
    Index image = first / outputs_, layer = first / across.output / down.output % deep.output;
    Index line = first / across.output % down.output, column = first % across.output;
    for (Index pixel = 0; pixel < count; ++pixel) {
      const Index left = column * across.stride - across.padding;
      const bool is_one_piece = across.dilation == 1 && 0 <= left && left + across.kernel <= across.input;
      const Index length = is_one_piece ? across.kernel * features : features, pieces = is_one_piece ? 1 : across.kernel;
      Index place = 0;
      for (Index i = 0; i < deep.kernel; ++i) {
        const Index z = layer * deep.stride + i * deep.dilation - deep.padding;
        for (Index j = 0; j < down.kernel; ++j) {
          const Index y = line * down.stride + j * down.dilation - down.padding;
          const bool line_is_inside = 0 <= z && z < deep.input && 0 <= y && y < down.input;
          for (Index k = 0; k < pieces; ++k, place += length) {
            const Index x = left + k * across.dilation;
            const bool is_inside = line_is_inside && 0 <= x && x < across.input;
            const Index source = is_inside ? ((image * deep.input + z) * down.input + y) * across.input + x : 0;
            visit(pixel, place, is_inside ? source * features : kPadding, length);
          }
        }
      }
      if (++column == across.output) column = 0, ++line;
      if (line == down.output) line = 0, ++layer;
      if (layer == deep.output) layer = 0, ++image;
    }
  }

  void gather(Index first, Index count, Rows patches) const {
    for_each_piece(first, count, [patches, x = job_.values.x](Index pixel, Index place, Index source, Index length) {
      float* to = patches[pixel] + place;
      if (source != kPadding) return copy(x + source, length, to);
      for (Index at = 0; at < length; at += kLanes) store(to + at, Vector{});  // what reaches too far is written again
    });
  }

  // The opposite of `gather`: it adds the gradient of each patch to that of x.
  void scatter(Index first, Index count, Rows patches) const {
    for_each_piece(first, count, [patches, d_x = job_.gradients.x](Index pixel, Index place, Index source, Index length) {
      if (source != kPadding) add(patches[pixel] + place, length, d_x + source);
    });
  }

  void backward_group(Index group, const Matrix& back, const Matrix& sum) const {
    const Index width = job_.out_features;
    const Matrix patches(kPixels, patch_), d_y(kPixels, width);
    if (job_.gradients.x) std::fill_n(job_.gradients.x + groups_.first(group) * image_, groups_.size(group) * image_, 0.0f);
    for (Index first = first_pixel(group); first < first_pixel(group + 1); first += kPixels) {
      const Index count = std::min(kPixels, first_pixel(group + 1) - first);
      for (Index row = 0; row < count; ++row) copy(job_.gradients.y + (first + row) * width, width, d_y[row]);
      if (job_.gradients.weight) {
        gather(first, count, patches);
        multiply(transposed(patches), d_y, sum, patch_, count, width, Result::kIsAdded);
      }
      if (job_.gradients.x) {
        multiply(plain(d_y), back, patches, count, width, patch_, Result::kReplaces);
        scatter(first, count, patches);
      }
    }
  }
};

inline void conv_forward(const ConvJob& job, const ForEach& for_each) { Convolution(job).forward(for_each); }
inline void conv_backward(const ConvJob& job, const ForEach& for_each) { Convolution(job).backward(for_each); }
