// Batch norm and layer norm: one pass for the sums, and one to write the result.
#include "fused/groups.h"
#include "fused/map.h"

namespace stridewise {
namespace {

// What each group's elements become: (x - center) * slope + offset, and with dy, (that + dy) * gain.
template <class T>
struct Lines {
  explicit Lines(Index groups)
      : block(4 * groups * Index(sizeof(T))),
        center(block.data<T>()),
        slope(center + groups),
        offset(slope + groups),
        gain(offset + groups) {}

  Block block;
  T *center, *slope, *offset, *gain;
};

template <bool WithDy, class T>
void write_tile(const Tiles& tiles, const Tile& tile, const Lines<T>& lines, const T* x, const T* dy, T* y) {
  const auto line = [&](auto at, Index first, auto center, auto slope, auto offset, auto gain) SW_LAMBDA {
    const auto value = (at(x + first) - center) * slope + offset;
    if constexpr (WithDy)
      return (value + at(dy + first)) * gain;
    else
      return value;
  };
  const Index group = tiles.group(tile, tile.kept.begin);
  const T *const centers = lines.center + group, *const slopes = lines.slope + group,
                 *const offsets = lines.offset + group;
  const T* const gains = WithDy ? lines.gain + group : slopes;
  for (Index row = tile.rows.begin; row < tile.rows.end; ++row) {
    Index first = tiles.offset(tile, row, tile.kept.begin);
    if (tiles.run == 1) {
      map_run(y + first, tile.kept.size(),
              [&](auto at) SW_LAMBDA { return line(at, first, at(centers), at(slopes), at(offsets), at(gains)); });
      continue;
    }
    for (Index k = 0; k < tile.kept.size(); ++k, first += tiles.run) {
      const T center = centers[k], slope = slopes[k], offset = offsets[k], gain = gains[k];
      map_run(y + first, tile.run.size(),
              [&](auto at) SW_LAMBDA { return line(at, first, center, slope, offset, gain); });
    }
  }
}

// Moments about a member of the group need one pass, and a large mean does them no harm.
template <class T>
void choose_pivots(const Tiles& tiles, const T* x, Index outer, Span kept, double* pivots) {
  for (Index k = kept.begin; k < kept.end; ++k) {
    const T member = x[(outer * tiles.rows * tiles.kept + k) * tiles.run];
    pivots[outer * tiles.kept + k] = std::isfinite(member) ? member : 0;
  }
}

template <class T>
class Normalize final : public Kernel {
 public:
  Normalize(const Grouping& grouping, Normalization kind, double eps, std::shared_ptr<const Epilogue> epilogue,
            int threads)
      : tiles_(grouping, threads), kind_(kind), eps_(eps), epilogue_(std::move(epilogue)) {
    const Index all = grouping.bytes(), each = grouping.groups() * Index(sizeof(T));
    algorithm = "group-norm";
    input_bytes = output_bytes = {all};
    if (kind == Normalization::batch_grad) input_bytes.push_back(all);
    input_bytes.resize(kind == Normalization::layer ? 1 : kind == Normalization::batch ? 3 : 5, each);
    if (kind == Normalization::batch || kind == Normalization::batch_grad) output_bytes.resize(3, each);
    own_inputs_ = input_bytes.size();
    if (epilogue_)
      input_bytes.insert(input_bytes.end(), epilogue_->operand_bytes.begin(), epilogue_->operand_bytes.end());
  }

  void run(void* const* buffers) const override {
    T* arrays[8];
    for (std::size_t i = 0; i < own_inputs_; ++i) arrays[i] = static_cast<T*>(buffers[i]);
    for (std::size_t i = 0; i < output_bytes.size(); ++i)
      arrays[own_inputs_ + i] = static_cast<T*>(buffers[input_bytes.size() + i]);
    const bool backward = kind_ == Normalization::batch_grad;
    const T *const x = arrays[backward], *const dy = arrays[0];
    Lines<T> lines(tiles_.groups());
    const bool is_batch = kind_ == Normalization::batch, has_own = is_batch || kind_ == Normalization::layer;
    const Affine affine = is_batch ? Affine{arrays[1], arrays[2], arrays[4], arrays[5]} : Affine{};
    // A tile that holds whole groups is summed and written in one visit, while it is in the cache.
    const bool by_tile = has_own && tiles_.parts() == 1;
    const Index groups = tiles_.groups();
    const Block block(has_own ? 3 * groups * Index(sizeof(double)) : 0);
    double* const pivots = block.data<double>();
    if (backward) {
      for_gradient(lines, dy, x, arrays[2], arrays[3], arrays[4], arrays[6], arrays[7]);
    } else if (!has_own) {
      for (Index g = 0; g < groups; ++g) set_line(lines, g, arrays[1][g], arrays[2][g], arrays[3][g], 0, arrays[4][g]);
    } else if (!by_tile) {
      for (Index outer = 0; outer < tiles_.outer; ++outer) choose_pivots(tiles_, x, outer, {0, tiles_.kept}, pivots);
      const GroupSums sums(tiles_, Summed::moments, x, x, pivots);
      from_moments(lines, {0, groups}, affine, pivots, sums.first, sums.second);
    }
    const auto write = backward ? write_tile<true, T> : write_tile<false, T>;
    const PostOps post_ops{epilogue_.get(), buffers + own_inputs_, arrays[own_inputs_]};
    tiles_.for_each(by_tile ? tuning::groups::kNormCycles : tuning::groups::kPassCycles, [&](const Tile& tile) {
      if (by_tile) {
        choose_pivots(tiles_, x, tile.outer, tile.kept, pivots);
        sum_moments(tiles_, tile, x, pivots, pivots + groups, pivots + 2 * groups);
        const Span own{tiles_.group(tile, tile.kept.begin), tiles_.group(tile, tile.kept.end)};
        from_moments(lines, own, affine, pivots, pivots + groups, pivots + 2 * groups);
      }
      write(tiles_, tile, lines, x, dy, arrays[own_inputs_]);
      if (!post_ops) return;
      // A tile has whole runs, or a part of just one.
      const Index first = tiles_.offset(tile, tile.rows.begin, tile.kept.begin);
      const Index count = tile.kept.size() * tile.run.size(), pitch = tiles_.kept * tiles_.run;
      count == pitch ? post_ops(first, count * tile.rows.size()) : post_ops(first, count, tile.rows.size(), pitch);
    });
  }

 private:
  // Batch norm's vectors, which layer norm does not have.
  struct Affine {
    const T *scale, *bias;
    T *means, *variances;
  };

  // The mean is pivot + shift.
  void set_line(Lines<T>& lines, Index g, double scale, double bias, double pivot, double shift,
                double variance) const {
    const T mean = T(pivot + shift);
    const double slope = scale / std::sqrt(variance + eps_), lost = pivot - mean + shift;
    // The offset makes up for the rounding of a large mean.
    lines.center[g] = mean, lines.slope[g] = T(slope),
    lines.offset[g] = T(std::abs(lost) > 0 ? bias - lost * slope : bias);
  }

  void from_moments(Lines<T>& lines, Span groups, const Affine& affine, const double* pivots, const double* firsts,
                    const double* seconds) const {
    const double members = double(tiles_.members());
    for (Index g = groups.begin; g < groups.end; ++g) {
      const double shift = firsts[g] / members, spread = seconds[g] / members - shift * shift;
      const double variance = spread < 0 ? 0 : spread;
      set_line(lines, g, affine.scale ? affine.scale[g] : 1, affine.bias ? affine.bias[g] : 0, pivots[g], shift,
               variance);
      if (affine.means) affine.means[g] = lines.center[g], affine.variances[g] = T(variance);
    }
  }

  void for_gradient(Lines<T>& lines, const T* dy, const T* x, const T* scale, const T* means, const T* variances,
                    T* dscale, T* dbias) const {
    const std::vector<double> centers(means, means + tiles_.groups());
    const GroupSums sums(tiles_, Summed::products, x, dy, centers.data());
    const double members = double(tiles_.members());
    for (Index g = 0; g < tiles_.groups(); ++g) {
      const double inverse = 1 / std::sqrt(variances[g] + eps_), along = sums.second[g] * inverse;
      dscale[g] = T(along), dbias[g] = T(sums.first[g]);
      lines.center[g] = means[g], lines.slope[g] = T(-along * inverse / members);
      lines.offset[g] = T(-sums.first[g] / members), lines.gain[g] = T(scale[g] * inverse);
    }
  }

  Tiles tiles_;
  Normalization kind_;
  double eps_;
  std::shared_ptr<const Epilogue> epilogue_;
  std::size_t own_inputs_;
};

// A tile holds whole groups, so it finds their statistics again and writes its gradient while it is in the cache.
template <class T>
class LayerNormGrad final : public Kernel {
 public:
  LayerNormGrad(const Grouping& grouping, double eps, int threads) : tiles_(grouping, threads, true), eps_(eps) {
    algorithm = "group-norm";
    input_bytes = {grouping.bytes(), grouping.bytes()}, output_bytes = {grouping.bytes()};
  }

  void run(void* const* buffers) const override {
    const T *const dy = static_cast<const T*>(buffers[0]), *const x = static_cast<const T*>(buffers[1]);
    const Index groups = tiles_.groups();
    const double members = double(tiles_.members());
    Lines<T> lines(groups);
    const Block block(5 * groups * Index(sizeof(double)));
    double *const pivots = block.data<double>(), *const firsts = pivots + groups, *const seconds = firsts + groups;
    double *const dys = seconds + groups, *const products = dys + groups;
    tiles_.for_each(2 * tuning::groups::kNormCycles, [&](const Tile& tile) {
      choose_pivots(tiles_, x, tile.outer, tile.kept, pivots);
      sum_moments(tiles_, tile, x, pivots, firsts, seconds);
      sum_products(tiles_, tile, x, dy, pivots, dys, products);
      for (Index g = tiles_.group(tile, tile.kept.begin); g < tiles_.group(tile, tile.kept.end); ++g) {
        const double shift = firsts[g] / members, spread = seconds[g] / members - shift * shift;
        const double padded = (spread < 0 ? 0 : spread) + eps_;
        const double slope = (shift * dys[g] - products[g]) / (members * padded);
        lines.center[g] = T(pivots[g] + shift), lines.slope[g] = T(slope), lines.gain[g] = T(1 / std::sqrt(padded));
        lines.offset[g] = T(-dys[g] / members - (pivots[g] - lines.center[g] + shift) * slope);
      }
      write_tile<true>(tiles_, tile, lines, x, dy, static_cast<T*>(buffers[2]));
    });
  }

 private:
  Tiles tiles_;
  double eps_;
};

}  // namespace

KernelPtr plan_normalization(const Grouping& grouping, Normalization kind, double eps,
                             std::shared_ptr<const Epilogue> epilogue, const Options& options) {
  return with_float(grouping.element, [&]<class T>(T) -> KernelPtr {
    if (kind == Normalization::layer_grad)
      return arithmetic(std::make_shared<LayerNormGrad<T>>(grouping, eps, options.threads), options);
    return arithmetic(std::make_shared<Normalize<T>>(grouping, kind, eps, epilogue, options.threads), options);
  });
}

}  // namespace stridewise
